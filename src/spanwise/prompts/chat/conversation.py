"""Turns a conversation into the text, tensors and images of a prompt."""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat import rewrites
from spanwise.prompts.chat.messages import REASONING_KEYS, Message, MessageReader, is_embedded, is_media, json_text
from spanwise.prompts.chat.template import check_ending, chosen_source
from spanwise.prompts.media.sources import Sources
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.utils import checks, preparation

RESERVED_VARIABLES = frozenset(
    {"self", "conversation", "messages", "chat_template", "tokenize", "return_dict", "return_tensors"}
    | {"tools", "add_generation_prompt", "continue_final_message", "raise_exception", "strftime_now"}
)
BYTES_PER_CHARACTER = 24
"""The scratch memory of rendering, which copies the text a few times and parses the arguments of tool calls."""


@dataclass(frozen=True)
class RenderedChat:
    """A chat prompt after its template has been applied."""

    parts: list[Any]
    """Text, token ids and embeddings. The text has the model's placeholder where each image goes."""
    images: list[Any]
    """The images, which are not yet opened."""
    has_tools_as_text: bool
    """Whether the tools are described in a message, which asks for calls in Hermes' format."""

    @property
    def ending(self) -> str:
        """The text that the reply follows."""
        return self.parts[-1] if isinstance(self.parts[-1], str) else ""

    def followed_by(self, text: str) -> "RenderedChat":
        return replace(self, parts=[*self.parts[:-1], self.ending + text] if self.ending else [*self.parts, text])


@dataclass(frozen=True)
class Conversation:
    """A chat prompt before it is rendered: its messages, and the options of its chat template."""

    messages: Any
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools_as_text: bool | None = None
    """Whether a message describes the tools, in place of the template. With None, only if the template cannot."""

    @staticmethod
    def are_messages(value: Any) -> bool:
        """Whether a value that may be any prompt is a list of chat messages."""
        return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)

    def template(self, tokenizer: Tokenizer) -> str:
        """The source of the chat template that applies, or an empty string if there is none."""
        return chosen_source(tokenizer.chat_template, self.chat_template, bool(self.tools) and not self.tools_as_text)

    def render(self, tokenizer: Tokenizer, placeholder: str | None, sources: Sources) -> RenderedChat:
        """Applies the chat template. `placeholder` is the model's text for an image, or None if it takes none."""
        check_variable_names(self.variables)
        check_ending(self.add_generation_prompt, self.continue_final_message)
        reader = MessageReader(placeholder is not None, sources)
        length = _messages_length(tokenizer, self.messages) + (options_length := self.options_length(tokenizer))
        with preparation.scratch(length * BYTES_PER_CHARACTER, "messages"):
            messages = [reader.read(message) for message in checks.items("messages", self.messages, "messages")]
        if not messages:
            raise InvalidInputError("messages is empty: send at least one.", "messages")
        length = _messages_length(tokenizer, messages) + options_length  # again, since documents have become text
        with preparation.scratch(length * BYTES_PER_CHARACTER, "messages"):
            if (documents := self.variables.get("documents")) and "documents" not in self.template(tokenizer):
                messages = rewrites.with_preamble(messages, f"Documents:\n{json_text(documents)}\n")
            render = self._templated if self.template(tokenizer) else self._built_in
            return render(tokenizer, messages, reader, placeholder)

    def options_length(self, tokenizer: Tokenizer) -> int:
        """Estimates the characters of the tools, the variables and the template, and raises if over the limit."""
        options = [self.tools, dict(self.variables), self.chat_template]
        return checks.characters("tools" if self.tools else "chat_template_kwargs", options, tokenizer.max_characters)

    def _templated(
        self, tokenizer: Tokenizer, messages: list[Message], reader: MessageReader, placeholder: str | None
    ) -> RenderedChat:
        from spanwise.prompts.chat.fitting import Fitter  # Jinja is slow to import

        # Each tensor passes through the template as a random marker, which no user can forge.
        source, mark = self.template(tokenizer), secrets.token_hex(16)
        for message in messages:
            message |= {
                key: f"<{mark}:{message[key]['index']}>" for key in REASONING_KEYS if is_embedded(message.get(key))
            }
        ending = {name: getattr(self, name) for name in ("add_generation_prompt", "continue_final_message")}

        def render(messages: list[Message], tools: list[Any] | None) -> Any:
            return tokenizer.apply_chat_template(
                messages, tools, chat_template=source, tokenize=False, **ending, **self.variables
            )

        fitter, tools = Fitter(source, render, placeholder, mark), self._tools()
        shown = fitter.shown_tools(tools) if tools and not self.tools_as_text else None
        if as_text := bool(tools) and shown is None and self.tools_as_text is not False:
            messages = rewrites.with_tools_as_text(rewrites.calls_and_results_as_text(messages), tools)
        pieces = re.split(rf"<{mark}:(\d+)>", fitter.fit(messages, shown))
        parts = [reader.tensors[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]
        return RenderedChat(parts, reader.images, as_text)

    def _built_in(
        self, tokenizer: Tokenizer, messages: list[Message], reader: MessageReader, placeholder: str | None
    ) -> RenderedChat:
        messages = rewrites.calls_and_results_as_text(rewrites.developer_as_system(messages))
        if as_text := bool(self.tools) and self.tools_as_text is not False:
            messages = rewrites.with_tools_as_text(messages, self._tools())
        turns = [(message["role"], list(map(reader.value, message["content"]))) for message in messages]
        parts = tokenizer.built_in_chat(turns, self.add_generation_prompt)
        return RenderedChat([placeholder if part is None else part for part in parts], reader.images, as_text)

    def _tools(self) -> list[Any]:
        return checks.items("tools", self.tools or [], "tools")


def check_variable_names(names: Iterable[str]) -> None:
    """Refuses `chat_template_kwargs` that would replace one of the `RESERVED_VARIABLES`."""
    if reserved := sorted(RESERVED_VARIABLES.intersection(names)):
        message = f"chat_template_kwargs sets {reserved[0]!r}, which Spanwise passes itself: leave it out."
        raise InvalidInputError(message, "chat_template_kwargs")


def image_tensors(messages: Any) -> dict[str, Any]:
    """Returns the named tensors of a conversation's one `image_embeds` part, for a model that takes no text."""
    reader = MessageReader(True, Sources())
    contents = [reader.read(message)["content"] for message in checks.items("messages", messages, "messages")]
    if contents != [[{"type": "image"}]] or not isinstance(reader.images[0], dict):
        remedy = 'send one message, whose one part is "image_embeds" that maps names to tensors'
        raise checks.refusal("messages", "This model has no tokenizer, and reads no text", remedy)
    return reader.images[0]


def _messages_length(tokenizer: Tokenizer, messages: Any) -> int:
    """Estimates the messages' characters, without media, and raises if over the limit."""
    return checks.characters("messages", messages, tokenizer.max_characters, is_media)
