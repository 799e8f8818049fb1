"""Fits a conversation to a chat template, so that the template accepts it and none of its text is lost.

A trial rendering with a numbered tag after each text shows what a template drops. A conversation that comes through
whole is rendered as it is. Any other gets every rewrite, and then each that it can do without is undone.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat import call_turns, rewrites
from spanwise.prompts.chat.dialect import dialect_of, names_role
from spanwise.prompts.chat.messages import Message, Part, json_text, text_part
from spanwise.prompts.chat.rewrites import Rewrite
from spanwise.utils import preparation
from spanwise.utils.logs import warn_once

Tools = list[Any] | None

REWRITES: tuple[Rewrite, ...] = (
    rewrites.calls_as_text,
    rewrites.results_as_text,
    rewrites.other_roles_as_user,
    rewrites.one_system_message,
    rewrites.system_as_user,
    rewrites.merged_turns,
    rewrites.one_text_part,
    rewrites.text_apart_from_calls,
    rewrites.one_call_per_turn,
    rewrites.alternating_turns,
    rewrites.empty_reasoning,
    rewrites.one_message,
)
"""Every rewrite, in the order in which they are applied."""
UNDO_ORDER: tuple[set[Rewrite], ...] = (
    {rewrites.one_message},
    {rewrites.calls_as_text, rewrites.results_as_text},
    {rewrites.results_as_text},
    {rewrites.system_as_user},
    {rewrites.one_system_message},
    {rewrites.other_roles_as_user},
    {rewrites.text_apart_from_calls},
    {rewrites.one_call_per_turn},
    {rewrites.alternating_turns},
    {rewrites.merged_turns},
    {rewrites.one_text_part},
    {rewrites.empty_reasoning},
)
"""The groups of rewrites to try doing without. Those that change a conversation most come first."""


@dataclass
class Fitter:
    """Renders one request's conversation with the chat template whose Jinja text is `source`."""

    source: str
    render: Callable[[list[Message], Tools], str]
    """Renders messages and tools with the template, as the request's options say."""
    placeholder: str | None
    """The model's text for an image."""
    tensor_mark: str
    """Tensor i is written as `<tensor_mark:i>`."""

    def __post_init__(self) -> None:
        self._dialect = dialect_of(self.source)
        self._layout = call_turns.call_layout(self.source)
        self._lays_out_images = bool(self.placeholder) and names_role(self.source, "image")
        self._reads_messages = "messages" in self.source
        if not self._reads_messages:  # a fixed prompt, which no rewrite can change
            warn_once("The chat template never reads messages, so the model does not see them.")

    def shown_tools(self, tools: list[Any]) -> Tools:
        """The tools in a form that the template renders, or None if it renders them in none."""
        question = [{"role": "user", "content": [text_part(rewrites.FILLER)]}]
        completed = [_completed(tool) for tool in tools]
        forms = (tools, completed, [_with_defaults_as_text(tool) for tool in completed])
        return next((form for form in forms if isinstance(self._trial(question, form), str)), None)

    def fit(self, messages: list[Message], tools: Tools) -> str:
        """Renders the conversation, with no more rewrites than it needs."""
        if not names_role(self.source, "developer"):
            messages = rewrites.developer_as_system(messages)
        if not names_role(self.source, "tool") and "tool_calls" not in self.source:
            messages = rewrites.calls_and_results_as_text(messages)
        if "[TOOL_CALLS]" in self.source:
            messages = rewrites.short_ids(messages)
        if self._layout and self._layout.has_one_call_per_message:  # it names a result after the latest call
            messages = rewrites.one_call_per_turn(messages)
        tools = tools or self._dialect.no_tools
        text = self._trial(messages, tools)
        return text if isinstance(text, str) else self._least_rewritten(messages, tools)

    def _least_rewritten(self, messages: list[Message], tools: Tools) -> str:
        applied, rewritten = set(REWRITES), _rewritten(messages, REWRITES)
        if not isinstance(text := self._trial(rewritten, tools), str):
            raise text
        for group in UNDO_ORDER:
            simpler = _rewritten(messages, applied - group)
            if isinstance(outcome := text if simpler == rewritten else self._trial(simpler, tools), str):
                applied, rewritten, text = applied - group, simpler, outcome
        return text

    def _trial(self, messages: list[Message], tools: Tools) -> str | InvalidInputError:
        """The rendered text, or the error that says why the template rejects or drops something."""
        preparation.hold(0, "messages")  # lets other threads run, and stops if the client has gone
        tags = _Tags()
        try:
            tagged = [tags.message(each) if self._reads_messages else each for each in messages]
            if not tags.all_in(self._rendered(tagged, tools and [*tools[:-1], tags.tool(tools[-1])])):
                raise InvalidInputError(
                    "The chat template drops the text of messages: use another template.", "messages"
                )
            text = self._rendered(messages, tools)
        except InvalidInputError as error:
            return error
        media = [part["type"] for message in messages for part in message["content"] if part["type"] != "text"]
        images = text.count(self.placeholder) if self.placeholder else 0
        if images < media.count("image") or text.count(self.tensor_mark) < media.count("prompt_embeds"):
            return InvalidInputError(
                "The chat template drops an image or prompt_embeds: use another template.", "messages"
            )
        return text

    def _rendered(self, messages: list[Message], tools: Tools) -> str:
        def render(messages: list[Message]) -> str:
            return self.render(list(map(self._written, messages)), tools)

        if self._layout is None:
            return render(messages)
        if "tool_responses" in self.source and "tool_call_id" not in self.source:
            messages = call_turns.with_results_inside(messages, self._joined)
        return call_turns.render_with_preambles(self._layout, messages, self._joined, render)

    def _written(self, message: Message) -> Message:
        """A message in the template's dialect."""
        parts = message["content"]
        if self._takes_parts(message):
            is_kept = ("text", "image") if self._lays_out_images else ("text",)
            content: Any = [p if p["type"] in is_kept else text_part(self._text(p)) for p in parts or [text_part("")]]
        else:
            content = self._joined(parts)
        if self._dialect.takes_arguments_as_text and "tool_calls" in message:
            calls = (_edited(c, arguments=json_text(c["function"]["arguments"])) for c in message["tool_calls"])
            message = message | {"tool_calls": list(calls)}
        return message | {"content": content}

    def _takes_parts(self, message: Message) -> bool:
        """Whether the template gets this message's content as a list of parts, and not as a string.

        An image stays a part even in a role of strings: the trial then fails, and a rewrite finds it a place.
        """
        role, has_image = message["role"], {"type": "image"} in message["content"]
        lays_out = self._lays_out_images and (has_image or role not in self._dialect.string_roles)
        is_silent = "tool_calls" in message and not message["content"]  # a list of one empty part would count as text
        return (lays_out and not is_silent) or role in self._dialect.part_roles

    def _joined(self, parts: list[Part]) -> str:
        """Writes parts as one string, with a line break between two texts."""
        breaks = ["", *("\n" * (a["type"] == b["type"] == "text") for a, b in pairwise(parts))]
        return "".join(gap + self._text(part) for gap, part in zip(breaks, parts, strict=False))

    def _text(self, part: Part) -> str:
        if part["type"] == "prompt_embeds":
            return f"<{self.tensor_mark}:{part['index']}>"
        return str(self.placeholder if part["type"] == "image" else part["text"])


class _Tags:
    """Tags texts with numbers, and checks that a rendering holds them all. Digits pass through any filter."""

    def __init__(self) -> None:
        self._mark, self._numbers = str(secrets.randbits(64)), count()

    def message(self, message: Message) -> Message:
        content = [p | {"text": p["text"] + self._new()} if p.get("text") else p for p in message["content"]]
        calls = [self._call(call) for call in message.get("tool_calls", ())]
        return message | {"content": content} | ({"tool_calls": calls} if calls else {})

    def tool(self, tool: Any) -> Any:
        tag = self._new()
        return _edited(tool, name=tag) if isinstance(tool, Mapping) else tool

    def all_in(self, text: str) -> bool:
        return len(set(re.findall(rf"{self._mark}(\d{{8}})", text))) == next(self._numbers)

    def _call(self, call: Message) -> Message:
        function = call["function"]
        return _edited(call, name=function["name"] + self._new(), arguments={**function["arguments"], "_": self._new()})

    def _new(self) -> str:
        return f"{self._mark}{next(self._numbers):08}"


def _rewritten(messages: list[Message], chosen: Collection[Rewrite]) -> list[Message]:
    for rewrite in REWRITES:
        messages = rewrite(messages) if rewrite in chosen else messages
    return messages


def _edited(tool_or_call: Mapping[str, Any], **fields: Any) -> Message:
    """A copy whose function has these fields. Transformers allows both OpenAI's nested form and a flat one."""
    own = {name: value for name, value in fields.items() if name in tool_or_call}
    function = tool_or_call.get("function")
    return {**tool_or_call, **own} | ({"function": {**function, **fields}} if isinstance(function, Mapping) else {})


def _completed(tool: Any) -> Any:
    """A tool with the optional fields that some templates take for granted."""
    match tool:
        case {"function": dict(function)} if isinstance(schema := function.get("parameters") or {}, dict):
            parameters = {"type": "object", "properties": {}, "required": []} | schema
            return _edited(tool, description=function.get("description") or "", parameters=parameters)
    return tool


def _with_defaults_as_text(tool: Any) -> Any:
    """A tool whose parameters that list choices have their defaults as text. Harmony's template takes no others."""

    def edited(schema: Any) -> Any:
        has_choices = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        is_text = not has_choices or isinstance(schema.get("default", ""), str)
        return schema if is_text else schema | {"default": json_text(schema["default"])}

    match tool:
        case {"function": {"parameters": {"properties": dict(listed)} as parameters}}:
            return _edited(tool, parameters=parameters | {"properties": {k: edited(v) for k, v in listed.items()}})
    return tool
