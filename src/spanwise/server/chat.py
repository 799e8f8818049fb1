"""/v1/chat/completions."""

from collections.abc import Iterator

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.core.outputs import CompletionOutput, Logprob, RequestOutput
from spanwise.engine.generation import GenerationRequest
from spanwise.server.choices import ChoicesReply, finite
from spanwise.server.replies import Json
from spanwise.server.schemas import ChatBody
from spanwise.server.service import Service


def chat(service: Service, reply_id: str, body: ChatBody) -> "ChatReply":
    if body.tool_choice != "none" and (body.tools or body.tool_choice not in (None, "auto")):
        raise unsupported("tool_choice", 'replies are not parsed for calls, so send "none" to only show the tools')
    if body.prompt_embeds is not None:
        raise unsupported("prompt_embeds", 'send them in a message, as {"type": "prompt_embeds", "data": ...}')
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    service.intake.top_count("top_logprobs", checks.integer("top_logprobs", body.top_logprobs, -1))
    checks.optional_integer("max_completion_tokens", body.max_completion_tokens, 0, service.parser.max_model_len)
    requests = service.generation_requests(
        reply_id,
        [{"prompt": service.conversation(body.messages, body)}],
        body,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    return ChatReply(service, reply_id, body, requests)


class ChatReply(ChoicesReply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    fields: ChatBody

    def whole(self, results: list[RequestOutput]) -> Json:
        return super().whole(results) | self.prompt_fields(self.requests[0])

    def opening_chunks(self, request: GenerationRequest, index: int) -> Iterator[Json]:
        delta = {"role": self._role(), "content": ""}
        chunk = {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]}
        yield chunk | self.prompt_fields(request) if index == 0 else chunk

    def content(self, request: GenerationRequest, output: CompletionOutput, index: int, is_first: bool) -> Json:
        last = self.fields.messages[-1]
        echoes = is_first and self.fields.echo and last["role"] == self._role() and isinstance(last.get("content"), str)
        text = last["content"] + output.text if echoes else output.text
        logprobs = None if output.logprobs is None else {"content": list(map(self._position, output.logprobs))}
        if self.fields.stream:
            return {"delta": {"content": text}, "logprobs": logprobs}
        message: Json = {"role": self._role(), "content": text, "reasoning": None, "tool_calls": []}
        return {"message": message, "logprobs": logprobs}

    def _role(self) -> str:
        continues = self.fields.continue_final_message or self.fields.add_generation_prompt is False
        return str(self.fields.messages[-1]["role"]) if continues else self.service.args.response_role

    def _position(self, entry: dict[int, Logprob]) -> Json:
        detokenizer = self.service.intake.detokenizer
        tokens = [
            {
                "token": self.token_text(token, value.decoded_token),
                "logprob": finite(value.logprob),
                "bytes": None if detokenizer is None else list(detokenizer.bytes_of(token)),
            }
            for token, value in entry.items()
        ]
        keeps_all = self.fields.top_logprobs == -1 or self.fields.logprob_token_ids
        return tokens[0] | {"top_logprobs": tokens if keeps_all else tokens[: self.fields.top_logprobs]}
