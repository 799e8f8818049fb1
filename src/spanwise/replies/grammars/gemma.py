"""Writes tools' schemas as a grammar in Gemma 4's notation.

A value that the notation cannot hold to its schema, such as a string with a pattern, is generated as JSON instead. The
reader of calls takes both.
"""

import json

import regex

from spanwise.readouts.lark import quoted
from spanwise.replies.formats.gemma_calls import BARE_KEY, GemmaLayout
from spanwise.replies.grammars.parts import Markers, enforced_schema, json_within
from spanwise.replies.tool_set import Schema, ToolSet

ANY_VALUE = {"anyOf": [{"type": name} for name in ("string", "number", "boolean", "null", "array", "object")]}
NATIVE_KEYWORDS = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}


def gemma_rules(tools: ToolSet, layout: GemmaLayout, marker: Markers) -> list[str]:
    """Defines `body`, which is a call after its opening."""
    writer, calls = _Writer(layout, marker), []
    for name in tools.schemas:
        calls.append(f"{json.dumps(name)} {writer.arguments(enforced_schema(tools, name))}")
    return [f'body: "call:" ({" | ".join(calls)}) {marker.either(layout.closing)}', *writer.rules]


class _Writer:
    """Each method returns an expression for the values of a simplified schema, and adds the rules that it needs."""

    def __init__(self, layout: GemmaLayout, marker: Markers) -> None:
        self._quote, self._marker = layout.quote, marker
        self._root: Schema = {}
        self._prefix = ""
        self.rules = [f"quote: {marker.either(layout.quote)}", *marker.text_until("text", layout.quote)]
        self.rules.append(f"KEY: /{BARE_KEY}/")
        self.rules.append(f"any: {self._value(ANY_VALUE)}")

    def arguments(self, root: Schema) -> str:
        self._root, self._prefix = root, f"tool_{len(self.rules)}"
        for name, schema in {"root": root, **root.get("$defs", {})}.items():
            self.rules.append(f"{self._prefix}_{name}: {self._value(schema)}")
        return f"{self._prefix}_root"

    def _value(self, schema: Schema | bool) -> str:
        if not isinstance(schema, dict) or not schema:
            return "any"
        schema = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
        if "$ref" in schema:
            return f"{self._prefix}_{schema['$ref'].rpartition('/')[2].replace('#', 'root')}"
        if "anyOf" in schema:
            return self._rule(" | ".join(map(self._value, schema["anyOf"])))
        if "enum" in schema:
            return self._rule(" | ".join(map(self._constant, schema["enum"])))
        kind = schema.get("type")
        if kind in NATIVE_KEYWORDS and schema.keys() - {"type"} <= NATIVE_KEYWORDS[kind]:
            native = {"string": self._string, "array": self._array, "object": self._object}[kind](schema)
            if native:
                return self._rule(native)
        return self._rule(json_within(schema, self._root))

    def _constant(self, value: object) -> str:
        if isinstance(value, str) and self._quote not in value:
            return f"quote {quoted(value)} quote"
        return quoted(json.dumps(value, ensure_ascii=False))

    def _string(self, schema: Schema) -> str:
        if schema.keys() == {"type"}:
            return "quote text"
        name, lengths = f"text_{len(self.rules)}", f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
        self.rules += self._marker.text_until(name, self._quote, f"/(?s:.){{{lengths}}}/")
        return f"quote {name}"

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        further = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {further}){"?" * (not least)} "]"'

    def _object(self, schema: Schema) -> str | None:
        """Returns None for an object that has both listed keys and others."""
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        if others is False:
            return f'"{{" {self._members(listed, schema.get("required", ()))} "}}"'
        if listed:
            return None
        member = f'KEY ":" {self._value(others)}'
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _members(self, listed: Schema, required: list[str]) -> str:
        """The members in the order of the chat template, which sorts them, and so of the model's training."""
        first, later = '""', ""  # those from a key on, if none came before it, and if one did
        for key in sorted(listed, key=str.lower, reverse=True):
            name = quoted(key) if regex.fullmatch(BARE_KEY, key) else self._constant(key)
            member, is_optional = f'{name} ":" {self._value(listed[key])}', key not in required
            first = self._rule(f"{member} {later}" + f" | {first}" * is_optional)
            later = self._rule(f'("," {member}){"?" * is_optional} {later}')
        return first

    def _rule(self, expression: str) -> str:
        name = f"value_{len(self.rules)}"
        self.rules.append(f"{name}: {expression}")
        return name
