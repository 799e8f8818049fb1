"""Turns a conversation into the text, tensors and images of a prompt."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat import tool_messages
from spanwise.prompts.chat.template import check_ending, chosen_source
from spanwise.prompts.media.embeddings import as_tensor, holds_floats
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.utils import checks, preparation

RESERVED_VARIABLES = frozenset(
    {"self", "conversation", "messages", "chat_template", "tokenize", "return_dict", "return_tensors"}
    | {"tools", "add_generation_prompt", "continue_final_message", "raise_exception", "strftime_now"}
)
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
IMAGE_PARTS = ("image_url", "image_pil", "image", "image_embeds")
BYTES_PER_CHARACTER = 24
"""The scratch memory of rendering, which copies the text a few times and parses the arguments of tool calls."""


@dataclass(frozen=True)
class Conversation:
    """A chat prompt before it is rendered: its messages, and the options of its chat template."""

    messages: Any
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools_as_text: bool = False
    """Whether to write tools and calls into the messages' text, even if the template has a format for them."""
    reply_prefix: str = ""

    def template(self, tokenizer: Tokenizer) -> str:
        """The source of the chat template that applies, or an empty string if there is none."""
        return chosen_source(tokenizer.chat_template, self.chat_template, bool(self.tools) and not self.tools_as_text)

    def checked_length(self, tokenizer: Tokenizer) -> int:
        """Estimates the length in characters, without images and tensors, and raises if it is over the limit."""
        length = checks.characters("messages", self.messages, tokenizer.max_characters, _is_media)
        others = [self.tools, dict(self.variables), self.chat_template]
        return length + checks.characters(
            "tools" if self.tools else "chat_template_kwargs", others, tokenizer.max_characters
        )

    def render(self, tokenizer: Tokenizer, placeholder: str | None) -> tuple[list[Any], list[Any]]:
        """Returns the prompt's parts (text, token ids and embeddings) and its images, which are not yet opened.

        The text has the model's `placeholder` where each image goes.
        """
        with preparation.scratch(self.checked_length(tokenizer) * BYTES_PER_CHARACTER, "messages"):
            return self._render(tokenizer, placeholder)

    def _render(self, tokenizer: Tokenizer, placeholder: str | None) -> tuple[list[Any], list[Any]]:
        if reserved := sorted(RESERVED_VARIABLES & set(self.variables)):
            message = f"chat_template_kwargs may not set {reserved[0]!r}: it belongs to the renderer."
            raise InvalidInputError(message, "chat_template_kwargs")
        messages, images = checks.items("messages", self.messages, "messages"), list[Any]()
        if not messages:
            raise InvalidInputError("messages is empty: send at least one.", "messages")
        tools = checks.items("tools", self.tools, "tools") if self.tools else None
        messages = tool_messages.for_template(messages, tools, "" if self.tools_as_text else self.template(tokenizer))
        contents = [_content(message, images if placeholder else None) for message in messages]
        if self.chat_template or tokenizer.chat_template:
            return self._templated(tokenizer, messages, contents, placeholder or ""), images

        check_ending(self.add_generation_prompt, self.continue_final_message)
        turns = [(message["role"], content) for message, content in zip(messages, contents, strict=True)]
        parts = tokenizer.built_in_chat(turns, self.add_generation_prompt)
        parts += [self.reply_prefix] if self.reply_prefix else []
        return [placeholder if part is None else part for part in parts], images

    def _templated(
        self, tokenizer: Tokenizer, messages: list[Any], contents: list[list[Any]], placeholder: str
    ) -> list[Any]:
        # Each tensor passes through the template as a random marker, which no user can forge.
        mark, tensors = secrets.token_hex(16), list[Any]()
        lays_out_images = bool(
            placeholder and re.search("""['"]image['"]""", str(self.chat_template or tokenizer.chat_template))
        )

        def written(content: list[Any]) -> Any:
            texts = []
            for at, part in enumerate(content):
                if isinstance(part, str):
                    texts.append("\n" * (at > 0 and isinstance(content[at - 1], str) and not lays_out_images) + part)
                elif part is None:
                    texts.append(placeholder)
                else:
                    texts.append(f"<{mark}:{len(tensors)}>")
                    tensors.append(part)
            if not lays_out_images:
                return "".join(texts)
            return [
                {"type": "image"} if p is None else {"type": "text", "text": t}
                for p, t in zip(content, texts, strict=True)
            ]

        text = tokenizer.apply_chat_template(
            [{**message, "content": written(content)} for message, content in zip(messages, contents, strict=True)],
            None if self.tools_as_text else self.tools,
            chat_template=self.chat_template,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tokenize=False,
            **self.variables,
        )
        pieces = re.split(rf"<{mark}:(\d+)>", text + self.reply_prefix)
        if len(set(pieces[1::2])) < len(tensors):
            message = "The chat template drops a message that holds prompt_embeds: move them to another message."
            raise InvalidInputError(message, "messages")
        return [tensors[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]


def image_tensors(messages: Any) -> dict[str, Any]:
    """Returns the named tensors of a conversation's one `image_embeds` part, for a model that takes no text."""
    images: list[Any] = []
    checked = map(tool_messages.normalised, checks.items("messages", messages, "messages"))
    contents = [_content(message, images) for message in checked]
    if contents != [[None]] or not isinstance(images[0], dict):
        expected = 'one "image_embeds" part that maps names to tensors, as this model has no tokenizer'
        raise InvalidInputError(f"messages must hold {expected} and reads no text.", "messages")
    return images[0]


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and "role" not in part and part.get("type") in ("prompt_embeds", *IMAGE_PARTS)


def _content(message: Any, images: list[Any] | None) -> list[Any]:
    """Lists a message's text and tensors, with None for each image.

    The images are appended to `images`, which is None if the model takes none.
    """
    content = message.get("content")
    if content is None or isinstance(content, str):
        return [content or ""]
    parts: list[Any] = []
    for part in checks.items("messages", content, "content parts, or a string, as each content"):
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = str(part.get("type")) if isinstance(part, Mapping) else None
        if kind == "prompt_embeds":
            parts.append(_tensor(kind, part.get("data")))
        elif kind in TEXT_PARTS:
            parts.append(checks.text("messages", part.get(TEXT_PARTS[kind])))
        elif kind in IMAGE_PARTS and images is not None:
            images.append(_image(kind, part.get(kind)))
            parts.append(None)
        else:
            kinds = (
                '"text" and "prompt_embeds" parts, as this model takes no images'
                if images is None
                else "text, images and embeddings"
            )
            raise checks.invalid("messages", f"made of {kinds}", kind or part)
    return parts or [""]


def _image(kind: str, value: Any) -> Any:
    if kind != "image_embeds":
        return value.get("url") if isinstance(value, Mapping) else value
    if not isinstance(value, Mapping):
        return _tensor(kind, value)
    return {name: item if name == "grid" else _tensor(str(name)[:100], item) for name, item in value.items()}


def _tensor(name: str, value: Any) -> Any:
    from spanwise.prompts.media.wire import decode_tensor  # its archive readers are slow to import

    return as_tensor(name, value if holds_floats(value) else decode_tensor(name, value))
