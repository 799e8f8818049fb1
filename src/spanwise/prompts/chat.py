"""Turns a conversation into the text and tensors of a prompt."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError
from spanwise.prompts.embeddings import as_tensor, holds_floats
from spanwise.prompts.tokenizer import Tokenizer
from spanwise.prompts.wire import decode_tensor

RESERVED_VARIABLES = frozenset(
    {"self", "conversation", "messages", "chat_template", "tokenize", "return_dict", "return_tensors"}
    | {"tools", "add_generation_prompt", "continue_final_message", "raise_exception", "strftime_now"}
)


@dataclass(frozen=True)
class Conversation:
    messages: Any
    chat_template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def render(self, tokenizer: Tokenizer) -> list[Any]:
        """Text, split wherever a message held embeddings."""
        if reserved := sorted(RESERVED_VARIABLES & set(self.variables)):
            message = f"chat_template_kwargs may not set {reserved[0]!r}: it belongs to the renderer."
            raise InvalidInputError(message, "chat_template_kwargs")
        messages = checks.items("messages", self.messages, "messages")
        if not messages:
            raise InvalidInputError("messages is empty: send at least one.", "messages")

        # Tensors pass through the template as a mark that no user can guess.
        mark, tensors = secrets.token_hex(16), list[Any]()
        text = tokenizer.apply_chat_template(
            [_flattened(message, mark, tensors) for message in messages],
            self.tools,
            chat_template=self.chat_template,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tokenize=False,
            **self.variables,
        )
        pieces = re.split(rf"<{mark}:(\d+)>", text)
        if len(set(pieces[1::2])) < len(tensors):
            message = "The chat template drops a message that holds prompt_embeds: move them to another message."
            raise InvalidInputError(message, "messages")
        return [tensors[int(piece)] if index % 2 else piece for index, piece in enumerate(pieces)]


def image_tensors(messages: Any) -> dict[str, Any]:
    """The named tensors of a conversation's one `image_embeds` part, for a model that reads nothing else."""
    contents = [
        message.get("content") if isinstance(message, Mapping) else None
        for message in checks.items("messages", messages, "messages")
    ]
    (part, *others) = [
        part for content in contents for part in (content if isinstance(content, list) else [content])
    ] or [None]
    tensors = part.get("image_embeds") if isinstance(part, Mapping) and not others else None
    if not isinstance(tensors, Mapping):
        expected = (
            'one "image_embeds" part that maps names to tensors, as this model has no tokenizer and reads no text'
        )
        raise InvalidInputError(f"messages must hold {expected}.", "messages")
    return {
        name: value if holds_floats(value) else decode_tensor(str(name)[:100], value) for name, value in tensors.items()
    }


def _flattened(message: Any, mark: str, tensors: list[Any]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise checks.invalid("messages", 'dictionaries with a "role" and a "content"', message)
    content = message.get("content")
    if content is None or isinstance(content, str):
        return {**message, "content": content or ""}

    text, after_text = "", False
    for part in checks.items("messages", content, "content parts, or a string, as each content"):
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "prompt_embeds":
            text += f"<{mark}:{len(tensors)}>"
            data = part.get("data")
            rows = data if holds_floats(data) else decode_tensor("prompt_embeds", data)
            tensors.append(as_tensor("prompt_embeds", rows))
        elif kind in ("text", "input_text", "output_text", "refusal"):
            text += "\n" * after_text + checks.text("messages", part.get("refusal" if kind == "refusal" else "text"))
        else:
            raise checks.invalid("messages", 'made of "text" and "prompt_embeds" parts for this model', kind or part)
        after_text = kind != "prompt_embeds"
    return {**message, "content": text}
