"""The grammars that make a model call tools, or keep its calls well-formed."""

import json
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.replies.constraints import Constraint, ToolSet
from spanwise.replies.tool_parsers import ToolParser
from spanwise.structured_outputs import JSON_WHITESPACE, check_constants, json_copy

Schema = dict[str, Any]
OPENS_AN_OBJECT = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def named_call(tool_set: ToolSet, name: str) -> Constraint:
    """Constrains the reply to the arguments of the tool `name`."""
    return Constraint("tools", {"json": _arguments(tool_set.schemas[name])})


def required_calls(tool_set: ToolSet) -> Constraint:
    """Constrains the reply to a JSON array of at least one call."""
    return Constraint("tools", {"json": _array(_call(tool_set, "arguments"), tool_set.parallel)})


def optional_calls(
    tool_set: ToolSet, tool_parser: ToolParser, answer: Constraint | None, tokenizer: Tokenizer
) -> Constraint | None:
    """Constrains the reply to either calls in the model's own format, or content that follows `answer`.

    Returns None if there is nothing to enforce: no structured output, and no strict tool.
    """
    if answer is None and not tool_set.strict:
        return None
    call = _call(tool_set, tool_parser.arguments_key, only_strict=True)
    spelled, token = _spellings(tool_parser.markers[0], tokenizer)
    closing = f"({' | '.join(filter(None, _spellings(tool_parser.closing, tokenizer)))})" if tool_parser.closing else ""
    more = "(GAP? opening body)*" if tool_set.parallel and not tool_parser.in_array else ""
    calls = _json("tools", _array(call, tool_set.parallel) if tool_parser.in_array else call)
    rules = [
        f"opening: {' | '.join(filter(None, (spelled, token)))}" + ("" if tool_parser.needs_opening else ' | ";"'),
        f"calls: body {more} GAP?",
        f"body: GAP? {calls} {closing and 'GAP? ' + closing}",
        r"GAP: /[ \n]{1,2}/",
    ]
    opening = "opening" if tool_parser.needs_opening else "opening?"
    if answer is not None:
        start = f"GAP? ({_json(answer.field, _answer_schema(answer))} | {opening} calls)"
    elif tool_parser.needs_opening:
        start = "TEXT | lead calls" + (token and f" | TEXT {token} calls")
        rules += ["TEXT: /(?s:.*)/", f"lead[lazy]: TEXT {spelled}"]
    else:
        start = rf"{opening} calls | /[ \n]{{0,2}}[^{{\[\s](?s:.*)/"
    return Constraint(answer.field if answer else "tools", {"grammar": "\n".join([f"start: {start}", *rules])})


def _answer_schema(answer: Constraint) -> Schema:
    match {name: value for name, value in answer.options.items() if value is not False}:
        case {"json": given, **others} if not others and isinstance(schema := json_copy(answer.field, given), dict):
            return schema
        case {"json_object": True, **others} if not others:
            return {"type": "object"}
    message = f'{answer.field} would leave no way to call a tool: send plain JSON, or tool_choice "none".'
    raise InvalidInputError(message, answer.field)


def _arguments(schema: Schema) -> Schema:
    """The schema of a tool's arguments. It allows only the listed parameters, unless the tool asks for more."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_complete = isinstance(listed, dict) and isinstance(required, list) and set(map(str, required)) <= listed.keys()
    closed = {"additionalProperties": False} if is_complete and not OPENS_AN_OBJECT & schema.keys() else {}
    return {"type": "object", **schema, **closed}


def _call(tool_set: ToolSet, key: str, only_strict: bool = False) -> Schema:
    def of(index: int, name: str) -> Schema:
        # With an $id of its own, a tool's schema stays the root that its references start from.
        own = {"$id": f"https://tools.invalid/{index}", **_arguments(tool_set.schemas[name])}
        own.pop("$schema", None)  # the oldest drafts know no $id
        properties = {
            "name": {"const": name},
            key: own if name in tool_set.strict or not only_strict else {"type": "object"},
        }
        return {"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": False}

    return {"anyOf": [of(index, name) for index, name in enumerate(tool_set.schemas)]}


def _array(call: Schema, parallel: bool) -> Schema:
    return {"type": "array", "items": call, "minItems": 1} | ({} if parallel else {"maxItems": 1})


def _json(field: str, schema: Schema) -> str:
    check_constants(field, schema)
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}})


def _spellings(marker: str, tokenizer: Tokenizer) -> tuple[str, str]:
    """The grammar's terminals for a marker: as text, and as a single token if the vocabulary has one."""
    token = tokenizer.convert_tokens_to_ids(marker)
    return json.dumps(marker), "" if token in (None, tokenizer.unk_token_id) else f"<[{token}]>"
