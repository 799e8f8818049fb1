"""The grammars that make a model call tools, or keep its calls well-formed."""

import json
import re
from typing import Any
from urllib.parse import quote

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas import simplified_schema
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.replies.constraints import Constraint
from spanwise.replies.formats.tagged_calls import KEY, Tags
from spanwise.replies.formats.values import parameter_types
from spanwise.replies.tool_parsers import JsonLayout
from spanwise.replies.tool_set import Schema, ToolSet
from spanwise.structured_outputs import JSON_WHITESPACE, json_copy

ANY_TEXT = {"type": "string"}
ANY_SCALAR = [{"type": name} for name in ("string", "integer", "number", "boolean")] + [{"enum": [None]}]


def named_call(tools: ToolSet, name: str) -> Constraint | None:
    """Constrains the reply to the arguments of the tool `name`, or to a custom tool's grammar if it has one."""
    options = tools.custom[name] if name in tools.custom else {"json": _arguments(tools, name)}
    return Constraint("tools", options) if options else None


def required_calls(tools: ToolSet) -> Constraint:
    """Constrains the reply to a JSON array of at least one call."""
    return Constraint("tools", {"json": _array(_call(tools, "arguments"), tools.parallel)})


def optional_calls(
    tools: ToolSet, layout: JsonLayout | Tags, answer: Constraint | None, tokenizer: Tokenizer
) -> Constraint | None:
    """Constrains the reply to either calls in the model's own format, or content that follows `answer`.

    Returns None if the format cannot express a strict tool's schema.
    """
    marker = _Markers(tokenizer)
    if isinstance(layout, JsonLayout):
        call = _call(tools, layout.arguments_key, only_strict=True)
        body = f"{_json(_array(call, tools.parallel) if layout.in_array else call)} {marker.spaced(layout.closing)}"
        rules, repeats, needs_opening = [f"body: GAP? {body}"], not layout.in_array, layout.needs_opening
    elif tagged := _tagged_rules(tools, layout, marker):
        rules, repeats, needs_opening = tagged, True, True
    else:
        return None
    rules += [
        f"opening: {marker.either(layout.opening)}" + ("" if needs_opening else ' | ";"'),
        f"calls: body {'(GAP? opening body)*' * (tools.parallel and repeats)} GAP?",
        r"GAP: /[ \n]{1,2}/",
        "TEXT: /(?s:.*)/",
    ]
    opening = "opening" if needs_opening else "opening?"
    if answer is not None:
        start = f"GAP? ({_json(_answer_schema(answer))} | {opening} calls)"
    elif needs_opening:
        start = "TEXT | lead calls"
        rules += marker.text_until("lead", layout.opening)
    else:
        start = rf"{opening} calls | /[ \n]{{0,2}}[^{{\[\s](?s:.*)/"
    return Constraint(answer.field if answer else "tools", {"grammar": "\n".join([f"start: {start}", *rules])})


def token_of(marker: str, tokenizer: Tokenizer) -> int | None:
    """The id of a marker that the vocabulary has as a single token."""
    token: int | None = tokenizer.convert_tokens_to_ids(marker)
    return None if token == tokenizer.unk_token_id else token


class _Markers:
    """Writes markers as Lark. A model may spell one out, or write it as a single token if the vocabulary has one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def either(self, marker: str) -> str:
        return f"({' | '.join(filter(None, (json.dumps(marker), self._token(marker))))})"

    def spaced(self, *markers: str) -> str:
        return " ".join(f"GAP? {self.either(marker)}" for marker in markers if marker)

    def around(self, tag: str, name: str) -> str:
        """A tag with the expression `name` in the place of its `{}`."""
        return " ".join(name if part == "{}" else self.either(part) for part in re.split("({})", tag) if part)

    def text_until(self, rule: str, marker: str) -> list[str]:
        """Defines `rule` as any text up to and including the marker."""
        token = self._token(marker)
        return [
            f"{rule}: {rule}_spelled{token and f' | TEXT {token}'}",
            f"{rule}_spelled[lazy]: TEXT {json.dumps(marker)}",
        ]

    def _token(self, marker: str) -> str:
        return "" if (token := token_of(marker, self._tokenizer)) is None else f"<[{token}]>"


def _tagged_rules(tools: ToolSet, tags: Tags, marker: _Markers) -> list[str] | None:
    """The rules for a call's body in a format of tags, or None if some strict tool's schema has no such form."""

    def parameter(key: str, value: str) -> str:
        return f"({' '.join(f'GAP? {marker.around(tag, key)}' for tag in tags.parameter)} {value})"

    calls = []
    for name in tools.schemas:
        parameters = [parameter("KEY", "text") + "*"]
        if name in tools.strict:
            schema = _arguments(tools, name)
            values = {
                key: _tagged_value(tools.schemas[name], schema, key, tags, marker)
                for key in schema.get("properties", ())
            }
            if schema.get("additionalProperties") is not False or "anyOf" in schema or not all(values.values()):
                return None
            required = schema.get("required", ())
            parameters = [
                parameter(json.dumps(key), value) + "?" * (key not in required) for key, value in values.items()
            ]
        calls.append(f"{marker.around(tags.function, json.dumps(name))} {' '.join(parameters)}")
    body = f"body: GAP? ({' | '.join(calls)}) {marker.spaced(*tags.closing)}"
    return [body, f"KEY: /{KEY}/", *marker.text_until("text", tags.value_closing)]


def _tagged_value(given: Schema, simplified: Schema, key: str, tags: Tags, marker: _Markers) -> str:
    """A parameter's value with its closing tag. It is empty for a string with limits, which only JSON can enforce."""
    schema, types = simplified["properties"][key], parameter_types(given, key)
    closing, padding = marker.either(tags.value_closing), r'"\n"?' * tags.pads_values
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else [ANY_TEXT]
    if not re.fullmatch(KEY, key):
        return ""
    if types and "string" not in types:
        pointer = quote(key.replace("~", "~0").replace("/", "~1"))
        within = {"$defs": {"tool": _rooted(simplified, 0)}, "$ref": f"{_id(0)}#/properties/{pointer}"}
        return f"GAP? {_json(within if '$ref' in json.dumps(schema) else schema)} GAP? {closing}"
    if ANY_TEXT in options and all(option in ANY_SCALAR for option in options):
        return "text"
    if "enum" in schema:
        spelled = (value if isinstance(value, str) else json.dumps(value) for value in schema["enum"])
        return f"{padding} ({' | '.join(map(json.dumps, spelled))}) {padding} {closing}"
    return ""


def _answer_schema(answer: Constraint) -> Schema:
    match {name: value for name, value in answer.options.items() if value is not False}:
        case {"json": given, **others} if not others and isinstance(schema := json_copy(answer.field, given), dict):
            return simplified_schema(answer.field, schema, strict=True)
        case {"json_object": True, **others} if not others:
            return {"type": "object"}
    message = f'{answer.field} would leave no way to call a tool: send plain JSON, or tool_choice "none".'
    raise InvalidInputError(message, answer.field)


def _arguments(tools: ToolSet, name: str) -> Schema:
    try:
        return simplified_schema("tools", {"type": "object", **tools.schemas[name]}, strict=name in tools.strict)
    except InvalidInputError as error:
        raise InvalidInputError(f"The tool {name!r} cannot be used: {error}", "tools") from None


def _call(tools: ToolSet, key: str, only_strict: bool = False) -> Schema:
    def of(index: int, name: str) -> Schema:
        is_free = only_strict and name not in tools.strict
        arguments = {"type": "object"} if is_free else _rooted(_arguments(tools, name), index)
        properties = {"name": {"const": name}, key: arguments}
        return {"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": False}

    return {"anyOf": [of(index, name) for index, name in enumerate(tools.schemas)]}


def _rooted(schema: Schema, index: int) -> Schema:
    """With an $id of its own, a tool's schema stays the root that its references start from."""
    return {"$id": _id(index), **schema}


def _id(index: int) -> str:
    return f"https://tools.invalid/{index}"


def _array(call: Schema, parallel: bool) -> Schema:
    return {"type": "array", "items": call, "minItems": 1} | ({} if parallel else {"maxItems": 1})


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}})
