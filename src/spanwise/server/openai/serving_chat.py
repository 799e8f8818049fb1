"""/v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from spanwise.engine.generation_request import GenerationRequest
from spanwise.outputs import CompletionOutput, RequestOutput
from spanwise.replies.message import MessageWriter
from spanwise.server.http.json_writer import Json, array, items
from spanwise.server.openai.chat_request import build_chat_request
from spanwise.server.openai.choices import ChoicesResponse, clamped_logprob, unpacked
from spanwise.server.openai.protocol import ChatBody
from spanwise.server.service import Service


class ChatCompletionResponse(ChoicesResponse):
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"
    fields: ChatBody

    def __init__(self, service: Service, response_id: str, body: ChatBody) -> None:
        request, form = build_chat_request(service, response_id, body)
        super().__init__(service, response_id, body, [request])
        self._writers: dict[int, MessageWriter] = defaultdict(lambda: MessageWriter(form))

    def full_body(self, results: list[RequestOutput]) -> Json:
        return super().full_body(results) | self.prompt_fields(self.requests[0])

    def opening_chunks(self, request: GenerationRequest, index: int) -> Iterator[Json]:
        delta = {"role": self._role(), "content": ""}
        chunk = {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]}
        yield chunk | self.prompt_fields(request) if index == 0 else chunk

    def content(self, request: GenerationRequest, output: CompletionOutput, index: int, is_first: bool) -> Json:
        writer, last, role = self._writers[index], self.fields.messages[-1], self._role()
        message = (
            writer.delta(output.text, output.finished()) if self.fields.stream else writer.whole(output.text, role)
        )
        if output.finished():
            del self._writers[index]
        if is_first and self.fields.echo and last["role"] == role and isinstance(last.get("content"), str):
            message["content"] = last["content"] + (message.get("content") or "")
        logprobs = None if output.logprobs is None else {"content": array(items(map(self._position, output.logprobs)))}
        choice: Json = {"delta": message or {"content": ""}} if self.fields.stream else {"message": message}
        is_named = isinstance(self.fields.tool_choice, dict) and "allowed_tools" not in self.fields.tool_choice
        if output.finish_reason == "stop" and writer.calls and not is_named:
            choice["finish_reason"] = "tool_calls"
        return choice | {"logprobs": logprobs}

    def _role(self) -> str:
        continues = self.fields.continue_final_message or self.fields.add_generation_prompt is False
        return str(self.fields.messages[-1]["role"]) if continues else self.service.args.response_role

    def _position(self, entry: Any) -> Json:
        detokenizer = self.detokenizer
        tokens = [
            {
                "token": self.token_text(token, value.decoded_token),
                "logprob": clamped_logprob(value.logprob),
                "bytes": None if detokenizer is None else list(detokenizer.bytes_of(token)),
            }
            for token, value in unpacked(entry, detokenizer).items()
        ]
        keeps_all = self.fields.top_logprobs == -1 or self.fields.logprob_token_ids
        return tokens[0] | {"top_logprobs": tokens if keeps_all else tokens[: self.fields.top_logprobs]}
