"""Writes turns with tool calls as gpt-oss and Gemma 4 generate them, where their chat templates would not.

Both models may say something before a call. Harmony's template takes that for reasoning, and later drops it. Gemma's
puts it after the results, and ends the turn. So the text passes through the template as a further call, and then takes
the place of that call.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from spanwise.prompts.chat.messages import REASONING_KEYS, Message, Part
from spanwise.prompts.chat.rewrites import without
from spanwise.utils import checks


class CallLayout(NamedTuple):
    """How a chat template writes a tool call."""

    opening: str
    closing: str
    """With `opening`, what a template writes around a call."""
    preamble: str
    """How the model writes the text before a call, with `{}` for it."""
    has_one_call_per_message: bool


HARMONY = CallLayout("<|start|>", "<|call|>", "<|start|>assistant<|channel|>commentary<|message|>{}<|end|>", True)
GEMMA = CallLayout("<|tool_call>", "<tool_call|>", "{}", False)


def call_layout(source: str) -> CallLayout | None:
    """The layout of a chat template, if that is Harmony's or Gemma 4's."""
    if "<|channel|>analysis" in source and "<|channel|>final" in source:
        return HARMONY
    return GEMMA if "<|tool_call>call:" in source else None


def render_with_preambles(
    layout: CallLayout,
    messages: list[Message],
    text_of: Callable[[list[Part]], str],
    render: Callable[[list[Message]], str],
) -> str:
    """Renders messages so that the text of one that has calls, its preamble, comes before those calls."""
    preambles, changed = dict[str, str](), list[Message]()
    for message in messages:
        if "tool_calls" in message and (text := text_of(message["content"])):
            preambles[name := secrets.token_hex(16)] = text
            changed += _with_stand_in(layout, message, name)
        else:
            changed.append(message)
    rendered, pieces, start = render(changed), [], 0
    for name, text in preambles.items():
        at = rendered.find(name, start)
        opening, closing = rendered.rfind(layout.opening, start, at), rendered.find(layout.closing, at)
        if min(at, opening, closing) >= 0:  # else the fitter finds the text missing
            pieces += [rendered[start:opening], layout.preamble.format(text)]
            start = closing + len(layout.closing)
    return "".join([*pieces, rendered[start:]])


def with_results_inside(messages: list[Message], text_of: Callable[[list[Part]], str]) -> list[Message]:
    """Moves each tool result into the `tool_responses` of its call's message, as Gemma 4's first templates need."""
    changed: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and changed and (calls := changed[-1].get("tool_calls")):
            call = next((call for call in calls if call.get("id") == message.get("tool_call_id")), calls[-1])
            result = {"name": call["function"]["name"], "response": text_of(message["content"])}
            changed[-1]["tool_responses"].append(result)
        elif "tool_calls" in message:
            given = checks.member_items("messages", "tool_responses", message.get("tool_responses") or [], "results")
            changed.append(message | {"tool_responses": list(given)})
        else:
            changed.append(message)
    return changed


def _with_stand_in(layout: CallLayout, message: Message, name: str) -> list[Message]:
    """Replaces a message's text with a first call, of a tool with this `name`."""
    stand_in = {"id": name, "type": "function", "function": {"name": name, "arguments": {}}}
    message = message | {"content": []}
    if layout.has_one_call_per_message:
        return [message | {"tool_calls": [stand_in]}, without(message, REASONING_KEYS)]
    return [message | {"tool_calls": [stand_in, *message["tool_calls"]]}]
