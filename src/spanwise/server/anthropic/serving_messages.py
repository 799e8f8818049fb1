"""/v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator

from starlette.responses import Response

from spanwise.prompts.parser import TokenizeOptions
from spanwise.server.anthropic.protocol import CountTokensBody, MessagesBody, to_chat_body
from spanwise.server.http.errors import ApiError, json_response
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.chat_request import plan_chat
from spanwise.server.openai.output_items import OutputItem, OutputItemsResponse, partial_object
from spanwise.server.openai.request_builder import check_stops
from spanwise.server.service import Service

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(service: Service, response_id: str, body: CountTokensBody) -> Response:
    prompt = service.parser.read(plan_chat(service, to_chat_body(body)).prompt, TokenizeOptions())
    adapter = service.input_processor.adapters.load(service.adapters.find(body.model))
    return json_response({"input_tokens": len(prompt) + len((adapter and adapter.soft_prompt) or ())})


class MessagesResponse(OutputItemsResponse):
    def __init__(self, service: Service, response_id: str, body: MessagesBody) -> None:
        check_stops(service, "stop_sequences", body.stop_sequences)
        super().__init__(service, response_id, to_chat_body(body, max_tokens=body.max_tokens, stop=body.stop_sequences))

    def summary(self) -> Json:
        envelope = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return envelope | {"content": list(map(_content, self.items)), **self._stop(), "usage": self._usage()}

    def begun(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.summary()}

    def opened(self, item: OutputItem) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": item.index, "content_block": _content(item)}

    def grown(self, item: OutputItem, text: str) -> Iterator[Json]:
        kind, key = DELTAS[item.kind]
        yield {"type": "content_block_delta", "index": item.index, "delta": {"type": kind, key: text}}

    def closed(self, item: OutputItem) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": item.index}

    def last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def keep_alive(self) -> Iterator[bytes]:
        return self.frame({"type": "ping"})

    def _stop(self) -> Json:
        if self.ending is None:
            reason = None
        elif self.ending.finish_reason != "stop":
            reason = "max_tokens"
        elif isinstance(self.ending.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.ending.stop_reason}
        else:
            reason = "tool_use" if any(item.kind == "call" for item in self.items) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }


def _content(item: OutputItem) -> Json:
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": item.text, "signature": ""}
    if item.kind == "content":
        return {"type": "text", "text": item.text}
    return {"type": "tool_use", "id": item.id, "name": item.tool, "input": partial_object(item.text)}
