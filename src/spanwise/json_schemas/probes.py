"""Asks llguidance about small schemas, so that its patterns and numbers need no second implementation here."""

import functools
import json
import re
from typing import Literal

from llguidance import LLMatcher, LLTokenizer

from spanwise.json_schemas.keywords import Part
from spanwise.readouts.matchers import MASK_FUEL, SAFE_CHARACTERS, index_tokens, new_matcher

Verdict = Literal["fine", "empty", "unsupported"]


def verdict(schema: Part, length: int = 0) -> Verdict:
    """Tells whether `schema` compiles, and whether a value can go on after its first `length` bytes.

    A schema that is too long to compile safely here counts as fine, and is judged when the whole grammar compiles.
    """
    source = _source(schema)
    return "fine" if len(source) > SAFE_CHARACTERS else _verdict(source, length)


def accepts(schema: Part, value: str) -> bool | None:
    """Tells whether a string satisfies `schema`, or returns None if that cannot be told."""
    source = _source(schema)
    if len(source) > SAFE_CHARACTERS or _verdict(source, 0) == "unsupported":
        return None
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f").encode(errors="replace")
    matcher = _compiled(source).deep_copy()
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


def _source(schema: Part) -> str:
    return "start: %json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})


@functools.lru_cache(maxsize=1024)
def _verdict(source: str, length: int) -> Verdict:
    matcher = _compiled(source).deep_copy()
    for _ in range(length + 1):
        allowed = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        if matcher.is_error():
            return "empty" if re.search("Unsatisfiable|NoExtension", matcher.get_error()) else "unsupported"
        if not allowed:
            break
        matcher.consume_token(allowed.bit_length() - 1)
    return "fine"


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> LLMatcher:
    return new_matcher(_bytes_tokenizer(), source, MASK_FUEL // 10)  # a real vocabulary takes more than bytes do


@functools.cache
def _bytes_tokenizer() -> LLTokenizer:
    return index_tokens([bytes([byte]) for byte in range(256)], [])
