"""/v1/chat/completions, and its form for several conversations."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from spanwise.engine.generation_request import GenerationRequest
from spanwise.outputs import CompletionOutput, RequestOutput
from spanwise.prompts.batches import naming_item
from spanwise.replies.message import MessageWriter
from spanwise.replies.parser import ReplyFormat
from spanwise.server.http import limits
from spanwise.server.http.json_writer import Json, array, items
from spanwise.server.openai.chat_request import build_chat_request
from spanwise.server.openai.choices import ChoicesResponse, position_json
from spanwise.server.openai.protocol import ChatBatchBody, ChatBody
from spanwise.server.openai.request_builder import check_request_set
from spanwise.server.service import Service
from spanwise.utils import checks


class _Chat(NamedTuple):
    form: ReplyFormat
    last_message: Json


class ChatCompletionResponse(ChoicesResponse):
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"
    fields: ChatBody

    def __init__(self, service: Service, response_id: str, body: ChatBody, batch: list[Any] | None = None) -> None:
        """`batch` holds conversations to answer, in place of the body's one."""
        conversations, self._is_batch = batch or [body.messages], batch is not None
        self._chats: dict[GenerationRequest, _Chat] = {}
        for index, messages in enumerate(conversations):
            with naming_item(f"Conversation {index}", len(conversations)):
                request, form = build_chat_request(service, response_id, body.model_copy(update={"messages": messages}))
            self._chats[request] = _Chat(form, messages[-1])
        super().__init__(service, response_id, body, list(self._chats))
        if self._is_batch:
            check_request_set(service, self.requests, body)
        self._writers: dict[int, MessageWriter] = {}

    def full_body(self, results: list[RequestOutput]) -> Json:
        return super().full_body(results) | ({} if self._is_batch else self.prompt_fields(self.requests[0]))

    def opening_chunks(self, request: GenerationRequest, index: int) -> Iterator[Json]:
        delta = {"role": self._role(request), "content": ""}
        chunk = {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]}
        yield chunk | self.prompt_fields(request) if index == 0 else chunk

    def content(self, request: GenerationRequest, output: CompletionOutput, index: int, is_first: bool) -> Json:
        (form, last), role = self._chats[request], self._role(request)
        writer = self._writers[index] = self._writers.get(index) or MessageWriter(form)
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
        return choice | {"logprobs": logprobs} | (self.prompt_fields(request) if self._is_batch else {})

    def _role(self, request: GenerationRequest) -> str:
        continues = self.fields.continue_final_message or self.fields.add_generation_prompt is False
        return str(self._chats[request].last_message["role"]) if continues else self.service.args.response_role

    def _position(self, entry: Any) -> Json:
        keeps_all = self.fields.top_logprobs == -1 or self.fields.logprob_token_ids
        top = None if keeps_all else self.fields.top_logprobs
        return position_json(entry, self.detokenizer, self._tokens_as_ids, top)


def chat_batch(service: Service, response_id: str, body: ChatBatchBody) -> ChatCompletionResponse:
    given = body.messages
    if not isinstance(given, list) or not 1 <= len(given) <= limits.MAX_PROMPTS or not isinstance(given[0], list):
        raise checks.refusal(
            "messages",
            "messages is not a batch of conversations, or has too many",
            f"send a list of 1 to {limits.MAX_PROMPTS} lists of messages",
        )
    return ChatCompletionResponse(service, response_id, body, given)
