"""The content parsers and transforms that a checkpoint's `response_template` may name."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import regex

from spanwise.replies.deltas import decoded_json
from spanwise.replies.formats.python_calls import python_calls

Options = Mapping[str, Any]
JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")


def transformed(transform: Any, scope: Mapping[str, Any]) -> Any:
    """Fills in each string such as "{content.args}" from `scope`. Raises `ValueError` if one is not there."""
    if isinstance(transform, dict):
        return {key: transformed(value, scope) for key, value in transform.items()}
    if isinstance(transform, list):
        return [transformed(value, scope) for value in transform]
    if not isinstance(transform, str) or not (placeholder := PLACEHOLDER.fullmatch(transform)):
        return transform
    value: Any = scope
    for key in placeholder[1].split("."):
        if not isinstance(value, Mapping) or key not in value:
            raise ValueError(f"{transform} has no value")
        value = value[key]
    return value


def _text(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Options) -> Any:
    """Parses JSON that may have quotation marks of its own, and keys with none."""
    strings = (
        f"{regex.escape(start)}(?P<string>.*?){regex.escape(end)}" for start, end in options.get("string_delims", ())
    )
    bare_keys = [r"(?<=[{,]\s*)(?P<string>\w+)(?=\s*:)"] if options.get("unquoted_keys") else []

    def standard(found: "regex.Match[str]") -> str:
        return found[0] if (string := found.groupdict().get("string")) is None else json.dumps(string)

    try:
        return decoded_json(
            regex.sub("|".join([*strings, JSON_STRING, *bare_keys]), standard, text, flags=regex.DOTALL)
        )
    except ValueError:
        if not options.get("allow_non_json"):
            raise
        return _text(text, options)


def _tags(text: str, options: Options) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    choice = options.get("value_parser_by") or {"group": None, "parsers": {}}
    for found in regex.finditer(options["tag_pattern"], text, flags=regex.DOTALL):
        groups: dict[Any, Any] = found.groupdict()
        parser = choice["parsers"].get(groups.get(choice["group"]), options.get("value_parser"))
        values.setdefault(groups["key"], []).append(_value(groups.get("value") or "", parser))
    merges = options.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    pairs = (line.partition(options.get("kv_sep", ":")) for line in text.split(options.get("line_sep", "\n")))
    parser = options.get("value_parser")
    return {_text(key, options): _value(_text(value, options), parser) for key, found, value in pairs if found}


def _value(text: str, parser: Options | None) -> Any:
    return text if parser is None else CONTENT_PARSERS[parser.get("name", "text")](text, parser.get("args", {}))


CONTENT_PARSERS: dict[str, Callable[[str, Options], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: decoded_json(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": lambda text, _: python_calls(text),
}
