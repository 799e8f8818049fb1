"""The reply of /v1/responses, and its events."""

import itertools
import time
from collections.abc import Iterator

from spanwise.server.blocks import Block, BlocksReply
from spanwise.server.http.errors import ApiError
from spanwise.server.openai.responses.body import ResponsesBody, translated
from spanwise.server.replies import Json
from spanwise.server.service import Service

ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
ECHOED = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "truncation", "metadata"}


class ResponsesReply(BlocksReply):
    def __init__(self, service: Service, reply_id: str, body: ResponsesBody) -> None:
        super().__init__(service, reply_id, translated(body, service.parser.max_model_len))
        params, self._numbers = self.requests[0].params, itertools.count()
        self._envelope = {
            **{"id": reply_id, "object": "response", "created_at": int(time.time()), "model": self.model},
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
            "output": [self._item(block) for block in self.blocks],
            "usage": self.ending and self._usage(),
        }

    def frame(self, event: Json) -> Iterator[bytes]:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def begun(self) -> Iterator[Json]:
        return ({"type": f"response.{name}", "response": self.summary()} for name in ("created", "in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Json:
        return self._event(block, f"{EVENTS[block.kind]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._event(block, "function_call_arguments.done", name=block.tool, arguments=block.text)
        else:
            yield self._event(block, f"{EVENTS[block.kind]}.done", text=block.text)
            yield self._event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def last_events(self) -> Iterator[Json]:
        yield {"type": f"response.{self._status()}", "response": self.summary()}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        yield from () if self.has_begun else self.begun()
        fields = error.body()["error"] | {"code": "invalid_prompt" if error.status == 400 else "server_error"}
        yield {"type": "response.failed", "response": self.summary() | {"status": "failed", "error": fields}}
        yield fields | {"type": "error", "error": fields}  # OpenAI's client raises for the inner one

    def _status(self) -> str:
        if self.ending is None:
            return "in_progress"
        return "completed" if self.ending.finish_reason == "stop" else "incomplete"

    def _item(self, block: Block) -> Json:
        status = self._status() if self.ending and block is self.blocks[-1] else "completed"
        item = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            return item | {"type": "function_call", "call_id": block.id, "name": block.tool, "arguments": block.text}
        own: Json = {"type": "reasoning", "summary": []}
        return (
            item
            | (own if block.kind == "reasoning" else {"type": "message", "role": "assistant"})
            | {"content": [_part(block)]}
        )

    def _event(self, block: Block, name: str, /, **fields: object) -> Json:
        event = {"type": f"response.{name}", "item_id": _item_id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        return event | {"logprobs": []} if name.startswith("output_text") else event

    def _usage(self) -> Json:
        thought = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        thought_ids = self.service.parser.require_tokenizer("input").encode(thought, add_special_tokens=False)
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(thought_ids), self.output_tokens)},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }


def _item_id(block: Block) -> str:
    return ID_PREFIXES[block.kind] + block.id


def _part(block: Block) -> Json:
    part = {"type": EVENTS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part
