"""The grammar of a whole reply in Harmony: reasoning, and then a call or the final message."""

import json

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.readouts.lark import write_lark
from spanwise.replies.constraints import Constraint
from spanwise.replies.formats.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from spanwise.replies.grammars.parts import COMMON_RULES, Markers, enforced_schema, json_rule
from spanwise.replies.tool_set import ToolSet
from spanwise.structured_outputs import checked_structure


def harmony_grammar(tools: ToolSet, answer: Constraint | None, thinks: bool, tokenizer: Tokenizer) -> Constraint:
    """`answer` constrains the final message. If the model `thinks`, it may open with one message of reasoning."""
    marker, replies = Markers(tokenizer), []
    names = {"begin": START, "channel": CHANNEL, "constrain": CONSTRAIN, "message": MESSAGE}
    rules = [
        *(f"{name}: {marker.either(text)}" for name, text in names.items()),
        'rest: message text begin "assistant"',
        'kind: " "? constrain? "json"',
        *marker.text_until("text", END),
        *COMMON_RULES,
    ]
    if not tools.is_forced:
        replies.append('channel "final" kind? message answer')
        rules.append(f"answer: {_embedded(answer, tokenizer) if answer else 'TEXT'}")
    if tools.schemas:
        has_preamble = not tools.is_forced and answer is None  # it would be content
        replies.append('(channel "commentary" rest)? ' * has_preamble + "call")
        rules.append(f"call: {' | '.join(_call(tools, name, tokenizer) for name in tools.schemas)}")
        replies += ['channel "commentary" rest channel "final" message answer'] * has_preamble
    start = "start: " + '(channel "analysis" rest)? ' * thinks + f"({' | '.join(replies)})"
    return Constraint(answer.field if answer else "tools", {"grammar": "\n".join([start, *rules])})


def _call(tools: ToolSet, name: str, tokenizer: Tokenizer) -> str:
    recipient = f'" to=functions." {json.dumps(name)}'
    if tools.choice == "named" and name in tools.custom:
        options = tools.custom[name]
        body = _embedded(Constraint("tools", options), tokenizer) if options else "TEXT"
    else:
        body = json_rule(enforced_schema(tools, name))
    return f'({recipient} channel "commentary" | channel "commentary" {recipient}) kind? message {body}'


def _embedded(constraint: Constraint, tokenizer: Tokenizer) -> str:
    """A structured output of any kind, as a grammar within another."""
    special_ids = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    try:
        return f"%lark {{\n{write_lark(checked_structure(constraint.field, constraint.options), special_ids)}\n}}"
    except InvalidInputError as error:
        raise InvalidInputError(f"{constraint.field} cannot be used: {error}", constraint.field) from None
