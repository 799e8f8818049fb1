"""The replies of /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator

from pydantic_core import from_json
from starlette.responses import Response

from spanwise.prompts.parser import TokenizeOptions
from spanwise.server.anthropic.body import CountTokensBody, MessagesBody, translated
from spanwise.server.blocks import Block, BlocksReply
from spanwise.server.http.errors import ApiError, json_response
from spanwise.server.openai.turn import plan_turn
from spanwise.server.replies import Json
from spanwise.server.service import Service

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(service: Service, reply_id: str, body: CountTokensBody) -> Response:
    prompt = service.parser.read(plan_turn(service, translated(body)).conversation, TokenizeOptions())
    adapter = service.input_processor.adapters.load(service.adapters.find(body.model))
    return json_response({"input_tokens": len(prompt) + len((adapter and adapter.soft_prompt) or ())})


class MessagesReply(BlocksReply):
    def __init__(self, service: Service, reply_id: str, body: MessagesBody) -> None:
        service.check_stops("stop_sequences", body.stop_sequences)
        super().__init__(service, reply_id, translated(body, max_tokens=body.max_tokens, stop=body.stop_sequences))

    def summary(self) -> Json:
        envelope = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return envelope | {"content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def begun(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.summary()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, text: str) -> Json:
        kind, key = DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def _stop(self) -> Json:
        if self.ending is None:
            reason = None
        elif self.ending.finish_reason != "stop":
            reason = "max_tokens"
        elif isinstance(self.ending.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.ending.stop_reason}
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    try:
        arguments = from_json(block.text, allow_partial=True)  # max_tokens may have cut a forced call off
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": block.id, "name": block.tool, "input": arguments}
