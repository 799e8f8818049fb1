"""What a chat template expects of its messages and how it marks reasoning, found by rendering small conversations."""

import functools
import re
from typing import Any, NamedTuple

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat.messages import REASONING_KEYS, Message, json_text, text_part
from spanwise.prompts.chat.renderer import compiled

QUESTION, THOUGHT, ANSWER = "9041", "9042", "9043"  # digits pass unchanged through any filter
ARGUMENTS = {"key": "9044"}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tool", "arguments": ARGUMENTS}}
TAG = r"[<\[][^<>\[\]\s]+[>\]]"


class Dialect(NamedTuple):
    """What the probes found out about one chat template."""

    no_tools: list[Any] | None
    """The value of `tools` in a request that has none. A template that is made for tools may need a list."""
    part_roles: frozenset[str]
    """The roles whose content the template reads only as a list of parts."""
    string_roles: frozenset[str]
    """The roles whose content it reads only as a string. It would print a list, brackets and all."""
    takes_arguments_as_text: bool
    """Whether a call's arguments must be JSON text rather than an object."""
    reasoning_markers: tuple[str, str] | None
    """The text that opens the assistant's reasoning, and the text that closes it."""
    thinks_only_if_asked: bool
    """Whether `enable_thinking` is off unless a request sets it."""


@functools.lru_cache(maxsize=16)
def dialect_of(source: str) -> Dialect:
    probe = _Probe(source)
    if not probe.shows("user", ANSWER) and not probe.shows("user", [text_part(ANSWER)]):
        probe.no_tools = []
    string_roles = frozenset[str]()
    for role in ("user", "assistant", "system", "developer", "tool"):
        match probe.shows(role, ANSWER), probe.shows(role, [text_part(ANSWER)]):
            case False, True:
                probe.part_roles |= {role}
            case True, False:
                string_roles |= {role}
    as_text, markers = probe.takes_arguments_as_text(), probe.reasoning_markers()
    return Dialect(probe.no_tools, probe.part_roles, string_roles, as_text, markers, probe.thinks_only_if_asked())


def names_role(source: str, role: str) -> bool:
    """Whether a template's source has this string as a literal."""
    return f"'{role}'" in source or f'"{role}"' in source


class _Probe:
    """Renders small conversations with one template. A rendering that fails is empty."""

    def __init__(self, source: str) -> None:
        self._template, self.part_roles = compiled(source), frozenset[str]()
        self.no_tools: list[Any] | None = None

    def shows(self, role: str, content: Any) -> bool:
        """Whether `content` comes through in a message of this role."""
        message, question = {"role": role, "content": content}, self._message("user", QUESTION)
        call = self._message("assistant", "", tool_calls=[CALL])
        conversation = {
            "user": [message],
            "assistant": [question, message],
            "system": [message, question],
            "developer": [message, question],
            "tool": [question, call, message | {"tool_call_id": CALL["id"]}],
        }
        return ANSWER in (text := self._render(conversation[role])) and repr(text_part(ANSWER)) not in text

    def takes_arguments_as_text(self) -> bool:
        def rendered(arguments: Any) -> str:
            call = CALL | {"function": {"name": "tool", "arguments": arguments}}
            return self._render_reply(tool_calls=[call])

        as_object = rendered(ARGUMENTS)
        return (not as_object or repr(ARGUMENTS) in as_object) and ARGUMENTS["key"] in rendered(json_text(ARGUMENTS))

    def reasoning_markers(self) -> tuple[str, str] | None:
        thought = dict.fromkeys(REASONING_KEYS, THOUGHT)
        for fields in (thought, thought | {"tool_calls": [CALL]}):  # some keep only the reasoning behind a call
            found = re.search(rf"({TAG}\w*)\s*{THOUGHT}\s*({TAG})", self._render_reply(**fields))
            if found and re.search("think|thought|reason", found[1], re.IGNORECASE):
                return found[1], found[2]
        return None

    def thinks_only_if_asked(self) -> bool:
        question = [self._message("user", QUESTION)]
        on, off = (self._render(question, add_generation_prompt=True, enable_thinking=value) for value in (True, False))
        return on != off == self._render(question, add_generation_prompt=True)

    def _render_reply(self, **fields: Any) -> str:
        return self._render([self._message("user", QUESTION), self._message("assistant", "", **fields)])

    def _message(self, role: str, text: str, **fields: Any) -> Message:
        return {"role": role, "content": [text_part(text)] if role in self.part_roles else text, **fields}

    def _render(self, messages: list[Message], add_generation_prompt: bool = False, **variables: Any) -> str:
        variables |= {"bos_token": "", "eos_token": "", "tools": self.no_tools}
        try:
            return self._template.render(messages, add_generation_prompt, False, variables)
        except InvalidInputError:
            return ""
