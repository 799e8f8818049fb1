"""What the grammars of all formats are made of: markers, and JSON that follows a tool's schema."""

import json
import re
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas import simplified_schema
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.replies.tool_set import Schema, ToolSet
from spanwise.structured_outputs import JSON_WHITESPACE

COMMON_RULES = [r"GAP: /[ \n]{1,2}/", "TEXT: /(?s:.*)/"]


def token_of(marker: str, tokenizer: Tokenizer) -> int | None:
    """The id of a marker that the vocabulary has as a single token."""
    token: int | None = tokenizer.convert_tokens_to_ids(marker)
    return None if token == tokenizer.unk_token_id else token


class Markers:
    """Writes markers as Lark. A model may spell one out, or write it as a single token if the vocabulary has one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def either(self, marker: str) -> str:
        """The expression for a marker, spelled out or as its token."""
        return f"({' | '.join(filter(None, (json.dumps(marker), self._token(marker))))})"

    def spaced(self, *markers: str) -> str:
        """The expression for markers in a row, each of which may follow whitespace."""
        return " ".join(f"GAP? {self.either(marker)}" for marker in markers if marker)

    def around(self, tag: str, name: str) -> str:
        """A tag with the expression `name` in the place of its `{}`."""
        return " ".join(name if part == "{}" else self.either(part) for part in re.split("({})", tag) if part)

    def text_until(self, rule: str, marker: str, text: str = "TEXT") -> list[str]:
        """Defines `rule` as `text` up to and including the marker."""
        token = self._token(marker)
        return [
            f"{rule}: {rule}_spelled{token and f' | {text} {token}'}",
            f"{rule}_spelled[lazy]: {text} {json.dumps(marker)}",
        ]

    def _token(self, marker: str) -> str:
        return "" if (token := token_of(marker, self._tokenizer)) is None else f"<[{token}]>"


def arguments_schema(tools: ToolSet, name: str) -> Schema:
    """The simplified schema of a tool's parameters."""
    try:
        return simplified_schema("tools", {"type": "object", **tools.schemas[name]}, strict=name in tools.strict)
    except InvalidInputError as error:
        raise InvalidInputError(f"The tool {name!r} cannot be used: {error}", "tools") from None


def enforced_schema(tools: ToolSet, name: str) -> Schema:
    """The schema that a call's arguments must follow: the tool's own if that is enforced, or else any object's."""
    return arguments_schema(tools, name) if tools.is_enforced(name) else {"type": "object"}


def json_rule(schema: dict[str, Any]) -> str:
    """The Lark expression for JSON that follows a schema."""
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}})


def json_within(schema: Schema, root: Schema) -> str:
    """`json_rule` for a part of the simplified schema `root`, from which its references start."""
    if "$ref" not in json.dumps(schema):
        return json_rule(schema)
    body = {keyword: value for keyword, value in root.items() if keyword != "$defs"}
    text = json.dumps(schema | {"$defs": {**root.get("$defs", {}), "root": body}})
    return json_rule(json.loads(text.replace('{"$ref": "#"}', '{"$ref": "#/$defs/root"}')))
