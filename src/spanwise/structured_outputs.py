"""`StructuredOutputsParams`: the schema, pattern or grammar that an output must follow."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
BACKENDS = ("auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer")
"""vLLM's grammar engines. Whichever is named, llguidance enforces the same constraint."""
MAX_MARKER_CHARACTERS = 64

JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
"""The whitespace allowed between JSON tokens. It is bounded, or a model could fill its output with blanks."""


@dataclass
class StructuredOutputsParams:
    """A constraint on the output. Set exactly one of the first six fields. See docs/structured-outputs.md."""

    json: Any = None
    """A JSON schema: a dictionary, its text, or a pydantic class."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """A grammar in Lark or GBNF syntax."""
    json_object: bool | None = None
    _: KW_ONLY
    structural_tag: str | dict[str, Any] | None = None

    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False
    """Has no effect: an object that lists keys always takes no others, unless its schema allows them."""
    after: str | None = None
    """A marker such as "</think>". The output is free up to and including it, and constrained from there on."""

    def __post_init__(self) -> None:
        self.json_object = checks.choice("json_object", self.json_object, (None, True, False)) or None
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            problem = f"structured_outputs has {' and '.join(given) or 'no constraint'}"
            raise checks.refusal("structured_outputs", problem, f"give it exactly one of {', '.join(KINDS)}")
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        for name in ("regex", "grammar", "whitespace_pattern", "after"):
            if (value := getattr(self, name)) is not None:
                checks.text(name, value)
        if self.choice is not None:
            self.choice = [checks.text("choice", item) for item in checks.items("choice", self.choice, "strings")]
            if not self.choice:
                raise checks.refusal("choice", "choice is empty", "list at least one string")
        if self.after is not None and not 0 < len(self.after) <= MAX_MARKER_CHARACTERS:
            raise checks.invalid("after", f"a marker of 1 to {MAX_MARKER_CHARACTERS} characters", self.after)
        self._check_json_options(given[0])

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    def _check_json_options(self, kind: str) -> None:
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            checks.choice(name, getattr(self, name), (None, True, False))
        for name in ("disable_any_whitespace", "whitespace_pattern", "disable_additional_properties"):
            if getattr(self, name) and kind in ("regex", "choice", "grammar"):
                raise InvalidInputError(f"{name} applies to JSON, and not to {kind}: leave it out.", name)
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise InvalidInputError(
                "Pass disable_any_whitespace or whitespace_pattern, not both.", "whitespace_pattern"
            )


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """Deprecated alias of `StructuredOutputsParams`, which also accepts `backend`."""

    backend: str | None = None

    def __post_init__(self) -> None:
        checks.choice("backend", self.backend, (None, *BACKENDS))
        super().__post_init__()


def checked_structure(field: str, value: Any) -> StructuredOutputsParams:
    """A validated copy of a `StructuredOutputsParams`, or one built from a dictionary of its fields."""
    if isinstance(value, StructuredOutputsParams):
        return replace(value)
    if not isinstance(value, Mapping):
        raise checks.invalid(field, "a StructuredOutputsParams, or a dictionary of its fields", value)
    known = [each.name for each in fields(GuidedDecodingParams)]
    given = {name: item for name, item in value.items() if item is not None}
    for name in given.keys() - known:
        raise checks.refusal(field, f"{field} has the unknown key {checks.shown(name)}", f"use {', '.join(known)}")
    return (GuidedDecodingParams if "backend" in given else StructuredOutputsParams)(**given)


def json_copy(field: str, value: Any) -> Any:
    """Parses JSON text, or deep-copies a value and checks that it is JSON."""
    with _as_json(field):
        return json.loads(value if isinstance(value, str) else json.dumps(value, allow_nan=False))


def checked_json(field: str, value: Any) -> str:
    """Writes a value as JSON text, or refuses one that is not JSON."""
    with _as_json(field):
        return json.dumps(value, allow_nan=False)


@contextmanager
def _as_json(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{field} is not valid JSON: {error}.", field) from None
