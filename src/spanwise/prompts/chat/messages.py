"""Validates chat messages, and brings them to one form: content as a list of parts, and arguments as objects."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.prompts.media.documents import document_text
from spanwise.prompts.media.sources import Sources
from spanwise.utils import checks
from spanwise.utils.float_arrays import as_tensor, holds_floats

Message = dict[str, Any]
Part = dict[str, Any]
"""`{"type": "text", "text": ...}`, `{"type": "image"}` or `{"type": "prompt_embeds", "index": ...}`."""

TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
IMAGE_PARTS = ("image_url", "image_pil", "image", "image_embeds")
GRID_KEYS = ("grid", "image_grid_thw")  # of image_embeds, which may be plain lists
REFUSED_PARTS = {
    **dict.fromkeys(("video", "video_url", "video_embeds"), "send the video's frames as images"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "send a transcript as text"),
}
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # each is some template's name for it
CUSTOM_INPUT = "input"
"""The one parameter of a custom tool, which takes free text, when it is shown to the model as a function."""


class WrittenArguments(dict[str, Any]):
    """A call's arguments, with the JSON text that they came as.

    A template that writes them as JSON gets that text. So a call that is sent back has the spacing that the model gave
    it, and is found in the prefix cache.
    """

    def __init__(self, decoded: Mapping[str, Any], text: str) -> None:
        super().__init__(decoded)
        self.as_written = text


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def json_text(value: Any) -> str:
    """Writes a value as JSON for a model to read. `WrittenArguments` keep the text that they came as."""
    if isinstance(value, WrittenArguments):
        return value.as_written
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise checks.refusal(
            "tools",
            f"A tool, a call or a result holds {checks.shown(value)}, which cannot be written as JSON",
            "use only strings, numbers, lists and dictionaries",
        ) from None


def is_media(part: Any) -> bool:
    """Whether a content part holds data that does not count as the conversation's text."""
    return isinstance(part, dict) and "role" not in part and part.get("type") in ("prompt_embeds", "file", *IMAGE_PARTS)


def is_embedded(reasoning: Any) -> bool:
    """Whether a message's reasoning is given as a "prompt_embeds" part, in place of text."""
    return isinstance(reasoning, Mapping) and reasoning.get("type") == "prompt_embeds"


@dataclass
class MessageReader:
    """Reads messages, and collects their images (not yet opened) and tensors in order."""

    takes_images: bool
    sources: Sources
    images: list[Any] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)

    def read(self, message: Any) -> Message:
        """Returns a checked copy of a message, whose `content` is a list of `Part`."""
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise checks.refusal(
                "messages",
                f'messages holds {checks.shown(message)}, which has no "role"',
                'write each message as {"role": "user", "content": "..."}',
            )
        fields = {key: value for key, value in message.items() if value is not None or key not in REASONING_KEYS}
        if fields["role"] == "function":  # this role and function_call are OpenAI's older form of tools
            fields["role"] = "tool"
        if (content := fields.get("content")) is None or isinstance(content, str):
            content = [text for text in (content, fields.pop("refusal", None)) if text]
        elif fields["role"] == "tool" and isinstance(content, Mapping):
            content = [json_text(content)]
        parts = checks.member_items("messages", "content", content, "content parts, or a string")
        fields["content"] = [self._part(part) for part in parts]
        older_call = fields.pop("function_call", None)
        calls = fields.pop("tool_calls", None) or (older_call and [{"type": "function", "function": older_call}])
        if calls:  # templates take even an empty list as a turn of calls
            fields["tool_calls"] = list(map(_call, checks.member_items("messages", "tool_calls", calls, "calls")))
        for key in REASONING_KEYS:
            if is_embedded(fields.get(key)):
                fields[key] = self._part(fields[key])
        if reasoning := next(filter(None, map(fields.get, REASONING_KEYS)), None):
            fields |= {key: fields.get(key) or reasoning for key in REASONING_KEYS}
        return fields

    def value(self, part: Part) -> Any:
        """A part's text or tensor, or None for an image."""
        return self.tensors[part["index"]] if part["type"] == "prompt_embeds" else part.get("text")

    def _part(self, part: Any) -> Part:
        if isinstance(part, str):
            return text_part(checks.text("messages", part))
        kind = str(part.get("type")) if isinstance(part, Mapping) else None
        if kind in TEXT_PARTS:  # a template may read a part's other fields, such as its language
            return {**part, **text_part(checks.text("messages", part.get(TEXT_PARTS[kind])))}
        if kind == "file":
            return text_part(document_text(part.get("file"), self.sources))
        if kind == "prompt_embeds":
            self.tensors.append(_tensor(kind, part.get("data")))
            return {"type": kind, "index": len(self.tensors) - 1}
        if kind in IMAGE_PARTS and self.takes_images:
            if (image := _image(kind, part.get(kind))) is None and part.get("uuid"):
                raise unsupported("uuid", "images are cached by their content, so send the image each time")
            self.images.append(image)
            return {"type": "image"}
        if kind in REFUSED_PARTS:
            raise InvalidInputError(f"A part of type {kind!r} is not supported: {REFUSED_PARTS[kind]}.", "messages")
        if kind in IMAGE_PARTS:
            problem = f"This model takes no images, and messages holds a part of type {kind!r}"
            raise checks.refusal("messages", problem, "remove it, or use a vision model")
        is_typed = isinstance(part, Mapping) and "type" in part
        found = f"of the unknown type {checks.shown(kind)}" if is_typed else f'with no "type", {checks.shown(part)}'
        kinds = '"text", ' + '"image_url", ' * self.takes_images + '"file" or "prompt_embeds"'
        raise checks.refusal("messages", f"messages holds a content part {found}", f"use {kinds}")


def _call(call: Any) -> Message:
    """Brings a tool call to OpenAI's nested form, with its arguments decoded."""
    match call:
        case {"custom": {"name": str(name), "input": str(text)}}:
            return {"id": call.get("id"), "type": "function", "function": _function(name, {CUSTOM_INPUT: text})}
        case {"function": {"name": str(name)} as function}:
            return {**call, "function": _function(name, function.get("arguments"))}
        case {"name": str(name)}:
            function = _function(name, call.get("arguments"))
            return {"type": "function", **call, **function, "function": function}
    raise checks.refusal(
        "messages",
        f"In messages, tool_calls holds {checks.shown(call)}, which names no function",
        'write each call as {"function": {"name": ..., "arguments": ...}}',
    )


def _function(name: str, arguments: Any) -> Message:
    """Decodes a call's arguments. Text that is not a JSON object, as in a call that was cut off, is kept in one."""
    from pydantic_core import from_json  # slow to import

    try:
        decoded = from_json(checks.text("messages", arguments or "{}")) if isinstance(arguments, str) else arguments
    except ValueError:
        decoded = arguments
    # Escapes are mostly the work of a client's encoder, and a model reads the characters better.
    if decoded and isinstance(decoded, dict) and isinstance(arguments, str) and "\\u" not in arguments:
        decoded = WrittenArguments(decoded, arguments.strip())
    is_object = decoded is None or isinstance(decoded, Mapping)
    return {"name": name, "arguments": decoded or {} if is_object else {"invalid_json": arguments}}


def _image(kind: str, value: Any) -> Any:
    if kind != "image_embeds":
        return value.get("url") if isinstance(value, Mapping) else value
    if not isinstance(value, Mapping):
        return _tensor(kind, value)
    return {name: item if name in GRID_KEYS else _tensor(str(name)[:100], item) for name, item in value.items()}


def _tensor(name: str, value: Any) -> Any:
    from spanwise.prompts.media.wire import decode_tensor  # its archive readers are slow to import

    return as_tensor(name, value if holds_floats(value) else decode_tensor(name, value))
