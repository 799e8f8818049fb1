"""Ways to rewrite a conversation for a chat template that cannot render it as it is.

Each keeps all the text, and keeps images in their order. None moves a message, so a conversation's earlier turns stay
a prefix of its later ones.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, groupby, takewhile, zip_longest
from typing import Any

from spanwise.prompts.chat.messages import REASONING_KEYS, Message, Part, json_text, text_part

Rewrite = Callable[[list[Message]], list[Message]]

SYSTEM_ROLES = ("system", "developer")
ID_LENGTH = 9  # Mistral's templates accept no other
FILLER = "..."
TOOLS_INSTRUCTION = """\
These tools are available:
{tools}
To use one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>. If none helps, just answer.
"""


def with_tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Describes the tools at the start of the first message, and asks for calls in Hermes' format."""
    listed = "\n".join(json_text(tool.get("function", tool) if isinstance(tool, Mapping) else tool) for tool in tools)
    return with_preamble(messages, TOOLS_INSTRUCTION.format(tools=listed))


def with_preamble(messages: list[Message], text: str) -> list[Message]:
    """Puts text at the start of the first message."""
    return [messages[0] | {"content": _joined([text, *messages[0]["content"]])}, *messages[1:]]


def developer_as_system(messages: list[Message]) -> list[Message]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def short_ids(messages: list[Message]) -> list[Message]:
    """Gives each call and result an id of `ID_LENGTH` letters and digits."""

    def shortened(fields: Message, key: str) -> Message:
        if re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", given := str(fields.get(key))):
            return fields
        return fields | {key: hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]}

    def rewritten(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
        return shortened(message, "tool_call_id") if message["role"] == "tool" else message

    return list(map(rewritten, messages))


def calls_as_text(messages: list[Message]) -> list[Message]:
    """Writes each message's tool calls into its content, in Hermes' format."""

    def rewritten(message: Message) -> Message:
        calls = [f"<tool_call>{json_text(call['function'])}</tool_call>" for call in message["tool_calls"]]
        return without(message, ["tool_calls"]) | {"content": _joined([*message["content"], *calls])}

    return [rewritten(message) if "tool_calls" in message else message for message in messages]


def results_as_text(messages: list[Message]) -> list[Message]:
    """Writes each run of tool results into one user message."""
    rewritten: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            parts = (part for result in run for part in ("<tool_response>", *result["content"], "</tool_response>"))
            rewritten.append({"role": "user", "content": _joined(parts)})
        else:
            rewritten += run
    return rewritten


def calls_and_results_as_text(messages: list[Message]) -> list[Message]:
    return results_as_text(calls_as_text(messages))


def other_roles_as_user(messages: list[Message]) -> list[Message]:
    known = (*SYSTEM_ROLES, "user", "assistant", "tool")
    return [message if message["role"] in known else _quoted([message]) for message in messages]


def one_system_message(messages: list[Message]) -> list[Message]:
    """Merges the system messages that open a conversation, and turns later ones into user messages."""
    opening = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return ([_merged(opening)] if opening else []) + system_as_user(messages[len(opening) :])


def system_as_user(messages: list[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] in SYSTEM_ROLES else message for message in messages]


def merged_turns(messages: list[Message]) -> list[Message]:
    """Merges neighbours that have the same role, other than tool results."""
    runs = groupby(messages, lambda message: message["role"])
    return [message for role, run in runs for message in (run if role == "tool" else [_merged(list(run))])]


def one_text_part(messages: list[Message]) -> list[Message]:
    return [message | {"content": _joined(message["content"])} for message in messages]


def text_apart_from_calls(messages: list[Message]) -> list[Message]:
    """Gives the text that comes with tool calls a message of its own, before them."""

    def split(message: Message) -> list[Message]:
        if "tool_calls" not in message or not message["content"]:
            return [message]
        return [without(message, ["tool_calls", *REASONING_KEYS]), message | {"content": []}]

    return [each for message in messages for each in split(message)]


def one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Turns parallel calls into a series, in which each call is followed by its result."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if turns and message["role"] == "tool":
            turns[-1][1].append(message)
        elif turns and not turns[-1][1] and "tool_calls" in turns[-1][0] and _has_only_calls(message):
            turns[-1] = _merged([turns[-1][0], message]), []  # some clients send each call in a message
        else:
            turns.append((message, []))

    def series(message: Message, results: list[Message]) -> Iterable[Message]:
        order = {str(result.get("tool_call_id")): at for at, result in enumerate(results)}
        calls = sorted(message.get("tool_calls", ()), key=lambda call: order.get(str(call.get("id")), len(results)))
        first = message | {"tool_calls": calls[:1]} if calls else message
        later = [{"role": message["role"], "content": [], "tool_calls": [call]} for call in calls[1:]]
        return filter(None, chain.from_iterable(zip_longest([first, *later], results)))

    return [each for turn in turns for each in series(*turn)]


def alternating_turns(messages: list[Message]) -> list[Message]:
    """Adds `FILLER` so that the user speaks first, the user and the assistant take turns, and neither is silent.

    As in Mistral's templates, tool calls and their results do not count as turns.
    """
    rewritten, due, filler = [], "user", [text_part(FILLER)]
    for message in messages:
        role, has_calls = message["role"], "tool_calls" in message
        if role in ("user", "assistant"):
            if role != due:
                rewritten.append({"role": due, "content": filler})
            due = "user" if role == "assistant" and not has_calls else "assistant"
            message = message if has_calls or message["content"] else message | {"content": filler}
        rewritten.append(message)
    return rewritten


def empty_reasoning(messages: list[Message]) -> list[Message]:
    """Gives empty reasoning to each assistant message that has none."""
    empty = dict.fromkeys(REASONING_KEYS, "")
    return [empty | message if message["role"] == "assistant" else message for message in messages]


def one_message(messages: list[Message]) -> list[Message]:
    """Writes the whole conversation as a transcript in one user message."""
    return messages if [message["role"] for message in messages] == ["user"] else [_quoted(messages)]


def _has_only_calls(message: Message) -> bool:
    return "tool_calls" in message and not any(map(message.get, ("content", *REASONING_KEYS)))


def _quoted(messages: list[Message]) -> Message:
    """Writes messages as a transcript, with the name of each one's role, in one user message."""
    parts = (part for message in calls_as_text(messages) for part in (f"{message['role']}:", *message["content"]))
    return {"role": "user", "content": _joined(parts)}


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    fields = {key: value for message in reversed(messages) for key, value in message.items()}
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    content = _joined(part for message in messages for part in message["content"])
    return fields | {"content": content} | ({"tool_calls": calls} if calls else {})


def _joined(content: Iterable[Part | str]) -> list[Part]:
    """Joins each run of text into one part, with a line break between its pieces."""
    joined: list[Part] = []
    parts = (text_part(part) if isinstance(part, str) else part for part in content)
    for kind, run in groupby(parts, lambda part: part["type"]):
        same = list(run)
        joined += [text_part("\n".join(part["text"] for part in same))] if kind == "text" else same
    return joined


def without(message: Message, keys: Collection[str]) -> Message:
    return {key: value for key, value in message.items() if key not in keys}
