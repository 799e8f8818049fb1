"""/v1/responses, and its streaming events."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from spanwise.server.http.errors import ApiError
from spanwise.server.http.json_writer import Json, array, items
from spanwise.server.openai.choices import position_json
from spanwise.server.openai.output_items import OutputItem, OutputItemsResponse
from spanwise.server.openai.responses.protocol import ResponsesBody, to_chat_body
from spanwise.server.service import Service

ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
EVENTS = {"reasoning": "reasoning_text", "content": "output_text"}
CALL_EVENTS = {"function_call": "function_call_arguments", "custom_tool_call": "custom_tool_call_input"}
ECHOED = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "truncation", "metadata"}


class ResponsesResponse(OutputItemsResponse):
    def __init__(self, service: Service, response_id: str, body: ResponsesBody) -> None:
        chat, self._tools = to_chat_body(body)
        super().__init__(service, response_id, chat)
        params, self._numbers = self.requests[0].params, itertools.count()
        self._top_logprobs = body.top_logprobs
        self._envelope = {
            **{"id": response_id, "object": "response", "created_at": int(time.time()), "model": self.model},
            **{name: getattr(body, name) for name in sorted(ECHOED)},
            **{"temperature": params.temperature, "top_p": params.top_p, "store": False, "error": None},
            "text": {"format": body.text.format or {"type": "text"}},
            "reasoning": {"effort": body.reasoning.effort},
        }

    def summary(self) -> Json:
        status = self._status()
        return self._envelope | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item_json(item) for item in self.items],
            "usage": self.ending and self._usage(),
        }

    def frame(self, event: Json) -> Iterator[bytes]:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def begun(self) -> Iterator[Json]:
        return ({"type": f"response.{name}", "response": self.summary()} for name in ("created", "in_progress"))

    def opened(self, item: OutputItem) -> Iterator[Json]:
        fields: Json = (
            self._item_json(item) | {"status": "in_progress"} | ({} if item.kind == "call" else {"content": []})
        )
        yield {"type": "response.output_item.added", "output_index": item.index, "item": fields}
        if item.kind != "call":
            yield self._event(item, "content_part.added", part=self._part(item))

    def grown(self, item: OutputItem, text: str) -> Iterator[Json]:
        if name := self._event_name(item):
            yield self._event(item, f"{name}.delta", delta=text)

    def closed(self, item: OutputItem) -> Iterator[Json]:
        if item.kind == "call":
            if name := self._event_name(item):
                call = self._tools.call_item(item.tool, item.text)
                yield self._event(
                    item, f"{name}.done", **{key: call[key] for key in call.keys() - {"type", "namespace"}}
                )
        else:
            yield self._event(item, f"{EVENTS[item.kind]}.done", text=item.text)
            yield self._event(item, "content_part.done", part=self._part(item))
        yield {"type": "response.output_item.done", "output_index": item.index, "item": self._item_json(item)}

    def last_events(self) -> Iterator[Json]:
        yield {"type": f"response.{self._status()}", "response": self.summary()}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        yield from self.begin_once()
        fields = error.body()["error"] | {"code": "invalid_prompt" if error.status == 400 else "server_error"}
        yield {"type": "response.failed", "response": self.summary() | {"status": "failed", "error": fields}}
        yield fields | {"type": "error", "error": fields}  # OpenAI's client raises only if there is an inner "error"

    def keep_alive(self) -> Iterator[bytes]:
        """Sends an event, as Codex ignores comments as keep-alives. The output is left out, as it may be long."""
        progress = {
            "type": "response.in_progress",
            "response": self._envelope | {"status": "in_progress", "output": []},
        }
        for event in list(self.begin_once()) or [progress]:
            yield from self.frame(event)

    def _event_name(self, item: OutputItem) -> str | None:
        """The name of the events that carry an item's text. The call of a built-in tool has none."""
        return (
            CALL_EVENTS.get(self._tools.call_item(item.tool, "")["type"]) if item.kind == "call" else EVENTS[item.kind]
        )

    def _status(self) -> str:
        if self.ending is None:
            return "in_progress"
        return "completed" if self.ending.finish_reason == "stop" else "incomplete"

    def _item_json(self, item: OutputItem) -> Json:
        status = self._status() if self.ending and item is self.items[-1] else "completed"
        common = {"id": _item_id(item), "status": status}
        if item.kind == "call":
            return common | {"call_id": item.id} | self._tools.call_item(item.tool, item.text)
        own: Json = {"type": "reasoning", "summary": []}
        return (
            common
            | (own if item.kind == "reasoning" else {"type": "message", "role": "assistant"})
            | {"content": [self._part(item)]}
        )

    def _event(self, item: OutputItem, name: str, /, **fields: object) -> Json:
        event = {"type": f"response.{name}", "item_id": _item_id(item), "output_index": item.index, **fields}
        if item.kind != "call":
            event["content_index"] = 0
        if name.startswith("output_text"):
            event["logprobs"] = self._logprobs(item.logprobs[-1:] if name.endswith("delta") else item.logprobs)
        return event

    def _part(self, item: OutputItem) -> Json:
        part = {"type": EVENTS[item.kind], "text": item.text}
        if item.kind != "content":
            return part
        return part | {"annotations": []} | ({"logprobs": self._logprobs(item.logprobs)} if item.logprobs else {})

    def _logprobs(self, parts: Iterable[list[Any]]) -> Any:
        options = self.service.input_processor.detokenizer, self.service.args.return_tokens_as_token_ids
        entries = [entry for part in parts for entry in part]
        return entries and array(items(position_json(entry, *options, self._top_logprobs) for entry in entries))

    def _usage(self) -> Json:
        thought = "".join(item.text for item in self.items if item.kind == "reasoning")
        thought_ids = self.service.parser.require_tokenizer("input").encode(thought, add_special_tokens=False)
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(thought_ids), self.output_tokens)},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }


def _item_id(item: OutputItem) -> str:
    return ID_PREFIXES[item.kind] + item.id
