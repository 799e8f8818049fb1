"""What /v1/responses and /v1/messages share: both become a chat request, and return its reply as a list of items."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from spanwise.engine.generation_request import GenerationRequest
from spanwise.outputs import CompletionOutput, RequestOutput
from spanwise.prompts.chat.messages import json_text
from spanwise.replies.deltas import DeltaKind, new_call_id
from spanwise.replies.parser import ReplyParser
from spanwise.server.http.bodies import validated
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.chat_request import build_chat_request
from spanwise.server.openai.protocol import ChatBody, TranslatedBody, TranslatedChat
from spanwise.server.openai.scored_text import ScoredText
from spanwise.server.openai.serving_engine import EngineResponse
from spanwise.server.service import Service
from spanwise.utils import checks

OPAQUE = re.compile(r"encrypted_\w+|(\w+_)?id|cache_control|signature|fingerprint")


@dataclass
class OutputItem:
    """Reasoning, text or one tool call: an output item of the Responses API, or a content block of the Messages API."""

    kind: DeltaKind
    index: int
    tool: str
    id: str = field(default_factory=new_call_id)
    parts: list[str] = field(default_factory=list)
    logprobs: list[list[Any]] = field(default_factory=list)
    """The logprob entries of each part's tokens, if they were asked for."""

    @property
    def text(self) -> str:
        return "".join(self.parts)


def as_chat(
    body: TranslatedBody, thinks: bool | None, format_field: str, shape: Json | None, **fields: object
) -> ChatBody:
    """Builds the chat body for another API's body.

    `thinks` sets the template's `enable_thinking`. `shape` is the output format that the body gave in `format_field`.
    """
    shared = {name: getattr(body, name) for name in TranslatedBody.model_fields}
    if thinks is not None:
        shared["chat_template_kwargs"] = {"enable_thinking": thinks} | (body.chat_template_kwargs or {})
    shared |= {"format_field": format_field, "response_format": _response_format(format_field, shape)}
    return validated(TranslatedChat, shared | fields)


def _response_format(format_field: str, shape: Json | None) -> Json | None:
    if shape is None or shape.get("type") in ("text", "json_object"):
        return shape
    if shape.get("type") != "json_schema" or not isinstance(shape.get("schema"), dict):
        raise checks.refusal(
            format_field,
            f"{format_field} has an unknown type, or lacks its schema",
            'use the type "text", "json_object", or "json_schema" with a "schema"',
        )
    return {"type": "json_schema", "json_schema": shape}


def as_record(item: Json) -> str:
    """Writes a block or an item that has no counterpart in a chat as JSON, without what a model cannot read."""

    def readable(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: readable(each) for key, each in value.items() if each is not None and not OPAQUE.fullmatch(key)
            }
        return list(map(readable, value)) if isinstance(value, list) else value

    return json_text(readable(item))


def partial_object(text: str) -> Json:
    """Decodes a call's arguments as far as they go, since max_tokens may have cut them off."""
    try:
        return dict(from_json(text, allow_partial=True))
    except ValueError:
        return {}


class OutputItemsResponse(EngineResponse[GenerationRequest]):
    """A response whose items are opened, extended and closed one after another."""

    closing = b""

    def __init__(self, service: Service, response_id: str, chat: ChatBody) -> None:
        request, form = build_chat_request(service, response_id, chat)
        super().__init__(service, [request], chat.stream)
        self.id, self.model = response_id, service.adapters.served_name(chat.model)
        self.items: list[OutputItem] = []
        self.ending: CompletionOutput | None = None
        self.prompt_tokens, self.cached_tokens, self.output_tokens = len(request.prompt), 0, 0
        self._parser, self.has_begun = ReplyParser(form), False
        self._scored = ScoredText() if chat.logprobs else None

    @abstractmethod
    def summary(self) -> Json:
        """The response so far. Once the reply has finished, this is the body of a response that is not streamed."""

    @abstractmethod
    def begun(self) -> Iterable[Json]:
        """The events that start the stream."""

    @abstractmethod
    def opened(self, item: OutputItem) -> Iterable[Json]:
        """The events that start an item."""

    @abstractmethod
    def grown(self, item: OutputItem, text: str) -> Iterable[Json]:
        """The events that add `text` to an item."""

    @abstractmethod
    def closed(self, item: OutputItem) -> Iterable[Json]:
        """The events that end an item."""

    def begin_once(self) -> Iterator[Json]:
        """The events that start the stream, unless they were sent."""
        if not self.has_begun:
            self.has_begun = True
            yield from self.begun()

    def frame(self, event: Json) -> Iterator[bytes]:
        yield f"event: {event['type']}\n".encode()
        yield from super().frame(event)

    def full_body(self, results: list[RequestOutput]) -> Json:
        list(self.events(0, results[0]))
        return self.summary()

    def events(self, prompt_index: int, result: RequestOutput) -> Iterator[Json]:
        (output,), items = result.outputs, self.items
        self.cached_tokens = result.num_cached_tokens if self.service.args.enable_prompt_tokens_details else 0
        yield from self.begin_once()
        self.output_tokens += len(output.token_ids)
        if self._scored is not None:
            self._scored.add(output.logprobs or ())
        for kind, text in self._parser.feed(output.text, output.finished()):
            if kind == "call" or (kind != "arguments" and (not items or items[-1].kind != kind)):
                yield from self.closed(items[-1]) if items else ()
                items.append(OutputItem(kind, len(items), text if kind == "call" else ""))
                yield from self.opened(items[-1])
            if kind != "call":
                items[-1].parts.append(text)
                if self._scored is not None:
                    items[-1].logprobs.append(self._scored.take(text))
                yield from self.grown(items[-1], text)
        if output.finished():
            self.ending = output
            yield from self.closed(items[-1]) if items else ()
