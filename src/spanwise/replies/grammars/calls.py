"""The grammars of calls that follow the reasoning: forced ones, and those that must be well-formed if there are any."""

import json
import re

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas import simplified_schema
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.replies.constraints import Constraint
from spanwise.replies.formats.gemma_calls import GemmaLayout
from spanwise.replies.formats.tagged_calls import KEY, Tags
from spanwise.replies.formats.values import parameter_types, typed_value
from spanwise.replies.grammars.gemma import gemma_rules
from spanwise.replies.grammars.parts import COMMON_RULES, Markers, arguments_schema, json_rule, json_within
from spanwise.replies.tool_parsers import JsonLayout, Layout
from spanwise.replies.tool_set import Schema, ToolSet
from spanwise.structured_outputs import json_copy

ANY_TEXT = {"type": "string"}
ANY_SCALAR = [{"type": name} for name in ("string", "integer", "number", "boolean")] + [{"enum": [None]}]


def named_call(tools: ToolSet, name: str) -> Constraint | None:
    """Constrains the reply to the arguments of the tool `name`, or to a custom tool's grammar if it has one."""
    options = tools.custom[name] if name in tools.custom else {"json": arguments_schema(tools, name)}
    return Constraint("tools", options) if options else None


def required_calls(tools: ToolSet) -> Constraint:
    """Constrains the reply to a JSON array of at least one call."""
    return Constraint("tools", {"json": _array(_call(tools, "arguments"), tools.parallel)})


def forced_calls(tools: ToolSet, layout: Tags | GemmaLayout, tokenizer: Tokenizer) -> Constraint | None:
    """Constrains the reply to calls in the model's own format. Returns None if that cannot express a tool's schema."""
    several = tools.parallel and tools.choice != "named"
    if rules := _call_rules(tools, layout, Markers(tokenizer), several):
        return Constraint("tools", {"grammar": "\n".join(["start: GAP? opening calls", *rules])})
    return None


def optional_calls(
    tools: ToolSet, layout: Layout, answer: Constraint | None, tokenizer: Tokenizer
) -> Constraint | None:
    """Constrains the reply to either calls in the model's own format, or content that follows `answer`.

    Returns None if the format cannot express a strict tool's schema.
    """
    marker, needs_opening = Markers(tokenizer), _needs_opening(layout)
    if not (rules := _call_rules(tools, layout, marker, tools.parallel)):
        return None
    opening = "opening" if needs_opening else "opening?"
    if answer is not None:
        start = f"GAP? ({json_rule(_answer_schema(answer))} | {opening} calls)"
    elif needs_opening:
        start = "TEXT | lead calls"
        rules += marker.text_until("lead", layout.opening)
    else:
        start = rf"{opening} calls | /[ \n]{{0,2}}[^{{\[\s](?s:.*)/"
    return Constraint(answer.field if answer else "tools", {"grammar": "\n".join([f"start: {start}", *rules])})


def _needs_opening(layout: Layout) -> bool:
    return not isinstance(layout, JsonLayout) or layout.needs_opening


def _call_rules(tools: ToolSet, layout: Layout, marker: Markers, several: bool) -> list[str] | None:
    """Defines `opening`, and `calls` for all that follows the first one."""
    if isinstance(layout, JsonLayout):
        call = _call(tools, layout.arguments_key)
        body = json_rule(_array(call, several) if layout.in_array else call)
        rules, several = [f"body: GAP? {body} {marker.spaced(layout.closing)}"], several and not layout.in_array
    elif isinstance(layout, GemmaLayout):
        rules = gemma_rules(tools, layout, marker)
    elif not (rules := _tagged_rules(tools, layout, marker) or []):
        return None
    return [
        *rules,
        f"opening: {marker.either(layout.opening)}" + ("" if _needs_opening(layout) else ' | ";"'),
        f"calls: body {'(GAP? opening body)*' * several} GAP?",
        *COMMON_RULES,
    ]


def _tagged_rules(tools: ToolSet, tags: Tags, marker: Markers) -> list[str] | None:
    """The rules for a call's body in a format of tags, or None if some enforced tool's schema has no such form."""

    def parameter(key: str, value: str) -> str:
        return f"({' '.join(f'GAP? {marker.around(tag, key)}' for tag in tags.parameter)} {value})"

    calls = []
    for name in tools.schemas:
        parameters = [parameter("KEY", "text") + "*"]
        if tools.is_enforced(name):
            schema = arguments_schema(tools, name)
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


def _tagged_value(given: Schema, simplified: Schema, key: str, tags: Tags, marker: Markers) -> str:
    """A parameter's value with its closing tag, or nothing if only JSON can enforce its schema.

    That is so for a string with limits, and for a value that the reader, which goes by `given`, could mistype.
    """
    schema, types = simplified["properties"][key], parameter_types(given, key)
    allowed = parameter_types(simplified, key)
    closing, padding = marker.either(tags.value_closing), r'"\n"?' * tags.pads_values
    if not re.fullmatch(KEY, key):
        return ""
    if not isinstance(schema, dict):
        return "text" if schema else ""
    if allowed and "string" not in types and _with_integers(allowed) <= _with_integers(types):
        return f"GAP? {json_within(schema, simplified)} GAP? {closing}"
    options = schema.get("anyOf", [schema])
    if ANY_TEXT in options and all(option in ANY_SCALAR for option in options):
        return "text" if types and types - {"null"} <= _with_integers(allowed) else ""  # `nullable` is not simplified
    spelled = {value if isinstance(value, str) else json.dumps(value): value for value in schema.get("enum", ())}
    if spelled and all(typed_value(text, types) == value for text, value in spelled.items()):
        return f"{padding} ({' | '.join(map(json.dumps, spelled))}) {padding} {closing}"
    return ""


def _with_integers(types: set[str]) -> set[str]:
    return types | {"integer"} if "number" in types else types


def _answer_schema(answer: Constraint) -> Schema:
    """The schema of the content that may come in place of calls. Any other kind of constraint is refused."""
    match {name: value for name, value in answer.options.items() if value is not False}:
        case {"json": given, **others} if not others and isinstance(schema := json_copy(answer.field, given), dict):
            return simplified_schema(answer.field, schema, strict=True)
        case {"json_object": True, **others} if not others:
            return {"type": "object"}
    message = f'{answer.field} would leave no way to call a tool: send plain JSON, or tool_choice "none".'
    raise InvalidInputError(message, answer.field)


def _call(tools: ToolSet, key: str) -> Schema:
    """The schema of one call as JSON, with its arguments under `key`."""

    def of(index: int, name: str) -> Schema:
        arguments = _rooted(arguments_schema(tools, name), index) if tools.is_enforced(name) else {"type": "object"}
        properties = {"name": {"const": name}, key: arguments}
        return {"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": False}

    return {"anyOf": [of(index, name) for index, name in enumerate(tools.schemas)]}


def _rooted(schema: Schema, index: int) -> Schema:
    """With an $id of its own, a tool's schema stays the root that its references start from."""
    return {"$id": f"https://tools.invalid/{index}", **schema}


def _array(call: Schema, parallel: bool) -> Schema:
    return {"type": "array", "items": call, "minItems": 1} | ({} if parallel else {"maxItems": 1})
