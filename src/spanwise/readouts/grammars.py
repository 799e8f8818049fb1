"""Compiles grammars for structured outputs, and keeps those that were used lately."""

import asyncio
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher

from spanwise.core.errors import InvalidInputError
from spanwise.readouts.lark import write_lark
from spanwise.readouts.mask_queue import MaskQueue
from spanwise.readouts.matchers import SAFE_CHARACTERS, compiles_within_limits, index_tokens, new_matcher
from spanwise.structured_outputs import StructuredOutputsParams
from spanwise.utils import preparation

MAX_KEPT_GRAMMARS, KEPT_GRAMMAR_BYTES = 128, 128 << 20
BYTES_PER_COMPILE_SECOND = 100 << 20  # the library does not tell a grammar's memory, so this estimates it

_PLACE_IN_SOURCE = re.compile(r"\Aat \d+\(\d+\): |\n +\d+ \| .*(\n +\^)?")
"""In an error, it would only confuse a caller who wrote no grammar."""


Key = tuple[str, str]
"""A grammar's source, and the marker after which it applies."""


@dataclass(eq=False)
class Grammar:
    """A compiled grammar, which sequences share.

    Each mask has a bit for each token, and one more that says whether the text may end.
    """

    matcher: LLMatcher
    """The matcher at the grammar's start. Each sequence advances a copy."""
    first_mask: bytes
    marker: bytes
    """`StructuredOutputsParams.after`: the output is free up to this text. It is empty if there is none."""
    free_masks: Mapping[bytes, bytes]
    """The masks before the marker, by the prefix of it that the output ends with."""
    source_length: int
    compile_seconds: float
    latest_mask_seconds: float = 0
    """How long the latest mask took to compute, for any sequence."""
    queue: MaskQueue = field(default_factory=MaskQueue)


class Grammars:
    """One model's compiled grammars. Any thread may ask for one, and other threads run while it compiles."""

    def __init__(self, pieces: list[bytes], special_ids: Mapping[str, int]) -> None:
        """`pieces` has the bytes of each output of the model, and none for those that the tokenizer lacks."""
        self.pieces, self._special_ids = pieces, special_ids
        self.tokenizer = index_tokens(pieces, list(special_ids.values()))
        self.end_mask = (1 << len(pieces)).to_bytes(4 * (len(pieces) // 32 + 1), "little")
        self._kept: LRUCache[Key, Grammar] = LRUCache(KEPT_GRAMMAR_BYTES, _kept_bytes)
        self._compiling: WeakValueDictionary[Key, Future[Grammar]] = WeakValueDictionary()
        self._small, self._large = (
            ThreadPoolExecutor(2, "spanwise-grammars"),
            ThreadPoolExecutor(1, "spanwise-grammars"),
        )
        self._lock = threading.Lock()

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        """Returns the grammar of a structured output, from the cache if it is there."""
        key, kind = (write_lark(params, self._special_ids), params.after or ""), params.kind
        with self._lock:
            grammar = self._kept.get(key)
        return grammar or preparation.awaited(key, lambda: self._compile(kind, key), lambda _: self._shared(kind, key))

    async def _shared(self, field: str, key: Key) -> Grammar:
        """Compiles a grammar once for all who ask meanwhile, and not at all if they leave first."""
        while True:
            with self._lock:
                if (future := self._compiling.get(key)) is None or future.cancelled():
                    threads = self._small if len(key[0]) <= SAFE_CHARACTERS else self._large
                    future = self._compiling[key] = threads.submit(self._compile, field, key)
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) is None or task.cancelling():  # else it was another who left
                    raise

    def _compile(self, field: str, key: Key) -> Grammar:
        with self._lock:
            grammar = self._kept.get(key)
        if grammar is None:
            grammar = self._build(field, *key)
            with self._lock:
                self._kept[key] = grammar
        return grammar

    def _build(self, field: str, source: str, after: str) -> Grammar:
        if not compiles_within_limits(source, self.pieces, list(self._special_ids.values())):
            message = f"{field} is too deep, or takes too much time or memory, to compile: send a simpler one."
            raise InvalidInputError(message, field)
        began = time.thread_time()
        matcher = new_matcher(self.tokenizer, source)
        # A warning means that some part would not be enforced.
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            cause = problems[0] if field == "grammar" else _PLACE_IN_SOURCE.sub("", problems[0])
            raise InvalidInputError(f"{field} is malformed or not supported: {error_cause(cause)}", field)
        first_mask = matcher.compute_bitmask()
        if matcher.is_error() or first_mask == self.end_mask:
            cause = error_cause(matcher.get_error()) or "it matches only the empty string"
            raise InvalidInputError(f"{field} admits no first token: {cause}", field)
        seconds, marker = time.thread_time() - began, after.encode()
        return Grammar(matcher, first_mask, marker, self._free_masks(marker), len(source), seconds)

    def _free_masks(self, marker: bytes) -> dict[bytes, bytes]:
        """Builds `Grammar.free_masks`. They ban only the tokens that run past the marker, unseen by the grammar."""
        if not marker:
            return {}
        suspects = [(token, piece) for token, piece in enumerate(self.pieces) if marker[-1] in piece[:-1]]
        free, masks = np.array([*map(bool, self.pieces), False]), {}
        for begun in (marker[:length] for length in range(len(marker))):
            allowed = free.copy()
            allowed[[token for token, piece in suspects if marker in begun + piece[:-1]]] = False
            masks[begun] = np.packbits(allowed, bitorder="little").tobytes()
        return masks


def _kept_bytes(grammar: Grammar) -> int:
    size = max(KEPT_GRAMMAR_BYTES // MAX_KEPT_GRAMMARS, int(grammar.compile_seconds * BYTES_PER_COMPILE_SECOND))
    return min(size, KEPT_GRAMMAR_BYTES // 2)


def error_cause(error: str) -> str:
    return error.replace("<non-verbose/>", "").strip()[:500]
