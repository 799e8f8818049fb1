"""Asks llguidance about small schemas, so that its patterns and numbers need no second implementation here."""

import functools
import json
from typing import Literal

from llguidance import LLMatcher, LLTokenizer

from spanwise.json_schemas.keywords import Part
from spanwise.readouts.matchers import SAFE_CHARACTERS, index_tokens, new_matcher

Verdict = Literal["fine", "empty", "unsupported"]


def verdict(schema: Part, start: str = "") -> Verdict:
    """Tells whether `schema` compiles, and then whether one of its values begins with `start` and goes on.

    One that is too long to compile safely here is passed, and judged when the whole grammar compiles.
    """
    source = _source(schema)
    return "fine" if len(source) > SAFE_CHARACTERS else _verdict(source, start)


def accepts(schema: Part, value: str) -> bool | None:
    """Tells whether a string satisfies `schema`, or returns None if that cannot be told."""
    source = _source(schema)
    if len(source) > SAFE_CHARACTERS or _verdict(source, "") == "unsupported":
        return None
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f").encode(errors="replace")
    matcher = _compiled(source).deep_copy()
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


def _source(schema: Part) -> str:
    return "start: %json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


@functools.lru_cache(maxsize=1024)
def _verdict(source: str, start: str) -> Verdict:
    matcher = _compiled(source).deep_copy()
    if matcher.is_error():
        return "empty" if "Unsatisfiable" in matcher.get_error() else "unsupported"
    matcher.consume_tokens(list(start.encode()))
    matcher.compute_bitmask()
    if matcher.is_error():
        return "empty" if "NoExtension" in matcher.get_error() else "unsupported"
    return "fine"


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> LLMatcher:
    return new_matcher(_bytes_tokenizer(), source)


@functools.cache
def _bytes_tokenizer() -> LLTokenizer:
    return index_tokens([bytes([byte]) for byte in range(256)], [])
