"""Writes each kind of structured output as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas import simplified_schema
from spanwise.structured_outputs import JSON_WHITESPACE, StructuredOutputsParams, json_copy
from spanwise.utils import checks

MAX_CHARACTERS = 1 << 20


def write_lark(params: StructuredOutputsParams, special_ids: Mapping[str, int]) -> str:
    """The grammar's source. `special_ids` maps the text of each special token to its id."""
    checks.characters(params.kind, getattr(params, params.kind), 4 * MAX_CHARACTERS)  # before it is copied or parsed
    if params.grammar is not None:
        source = _from_either_syntax(_bounded("grammar", params.grammar))
    elif params.regex is not None:
        source = f"start: /{regex_to_lark(params.regex, use_ascii='d')}/" if params.regex else 'start: ""'
    elif params.choice is not None:
        source = "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, params.choice))
    elif params.structural_tag is not None:
        source = _tagged(params, special_ids)
    else:
        source = "start: " + _json_rule({"type": "object"} if params.json_object else params.json, params)
    return _bounded(params.kind, source)


def _bounded(field: str, source: str) -> str:
    if len(source) > MAX_CHARACTERS:
        raise InvalidInputError(f"{field} takes over {MAX_CHARACTERS} characters: send a smaller one.", field)
    return source


def quoted(text: str) -> str:
    """A literal in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _from_either_syntax(source: str) -> str:
    """Converts a grammar in GBNF to Lark. One in Lark is returned as it is."""
    if not re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", source):
        return source
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # the converter has no error class of its own
        raise InvalidInputError(f"grammar is not valid GBNF: {str(error)[:500]}", "grammar") from None


def _json_rule(given: Any, params: StructuredOutputsParams) -> str:
    schema = json_copy(params.kind, given)
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise checks.invalid(params.kind, "a JSON schema, which is an object", given)
    schema = simplified_schema(params.kind, schema, strict=True)
    spacing = {"whitespace_pattern": params.whitespace_pattern or JSON_WHITESPACE}
    schema["x-guidance"] = {"whitespace_flexible": False} if params.disable_any_whitespace else spacing
    return f"%json {json.dumps(schema)}"


def _tagged(params: StructuredOutputsParams, special_ids: Mapping[str, int]) -> str:
    """The grammar of a `structural_tag`: free text, in which a trigger must go on as a structure that it begins."""
    structures, triggers = _read_tags(params.structural_tag)
    names = re.compile(f"({'|'.join(map(re.escape, sorted(special_ids, key=len, reverse=True))) or '(?!)'})")

    def literal(text: str) -> str:
        parts = enumerate(names.split(text))
        return " ".join(f"<[{special_ids[part]}]>" if at % 2 else quoted(part) for at, part in parts if part)

    rules, pieces, free = ["TEXT: /(?s:.*)/", "text: TEXT"], [], set(special_ids.values())
    for index, structure in enumerate(structures):
        begin, end = (checks.text(f"structural_tag's {key}", structure.get(key)) for key in ("begin", "end"))
        if (trigger := next(filter(begin.startswith, triggers), None)) is None:
            raise checks.refusal(
                "structural_tag's begin",
                f"structural_tag's begin, {checks.shown(begin)}, starts with none of the triggers",
                "add a trigger for it",
            )
        rules.append(f"trigger_{index}[lazy]: TEXT {quoted(trigger)}")
        openings = [f"trigger_{index} {literal(begin[len(trigger) :])}"]
        if special := names.match(begin):
            openings.append(f"text {literal(begin)}")
            free.discard(special_ids[special[0]])
        rules.append(f"body_{index}: {_json_rule(structure.get('schema'), params)}")
        pieces += [f"{opening} body_{index} {literal(end)}" for opening in openings]
    if free:
        pieces.append(f"text <[{','.join(map(str, sorted(free)))}]>")
    return "\n".join([f"start: ({' | '.join(pieces)})* text", *rules])


def _read_tags(given: Any) -> tuple[list[dict[str, Any]], list[str]]:
    tags = json_copy("structural_tag", given)
    if not isinstance(tags, dict) or tags.keys() - {"type"} != {"structures", "triggers"}:
        raise checks.invalid("structural_tag", 'an object with "structures" and "triggers", and no "format"', given)
    structures = checks.items("structural_tag's structures", tags["structures"], "objects")
    if not structures or not all(isinstance(structure, dict) for structure in structures):
        raise checks.invalid("structural_tag's structures", 'objects with "begin", "schema" and "end"', structures)
    return structures, checks.strings("structural_tag's triggers", tags["triggers"])
