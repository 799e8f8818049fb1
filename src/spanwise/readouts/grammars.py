"""Compiles grammars with llguidance, and follows one along a sequence."""

import asyncio
import copy
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.dtypes import Array
from spanwise.readouts.adjustments import token_mask
from spanwise.readouts.lark import write_lark
from spanwise.readouts.mask_queue import MaskQueue
from spanwise.readouts.matchers import SAFE_CHARACTERS, compiles_within_limits, index_tokens, new_matcher
from spanwise.structured_outputs import StructuredOutputsParams
from spanwise.utils import preparation

MAX_KEPT_GRAMMARS, KEPT_GRAMMAR_BYTES = 128, 128 << 20
BYTES_PER_COMPILE_SECOND = 100 << 20  # the library does not tell a grammar's memory, so this estimates it
COSTLY_MASK_SECONDS = 0.01  # most take a hundredth of this, and an ambiguous grammar's take seconds
OFFLOADED_TOKENS_PER_SECOND = 1000
"""For each second that a slow mask takes, this many of its sequence's next masks go to another thread."""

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
            raise InvalidInputError(f"{field} is malformed or not supported: {_cause(cause)}", field)
        first_mask = matcher.compute_bitmask()
        if matcher.is_error() or first_mask == self.end_mask:
            cause = _cause(matcher.get_error()) or "it matches only the empty string"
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


class Guide:
    """One sequence's place in a grammar. A token that ends the sequence may come only where the text is valid."""

    def __init__(self, grammars: Grammars, grammar: Grammar, ending_ids: frozenset[int]) -> None:
        self._grammars, self._grammar = grammars, grammar
        self._ending_mask = token_mask(ending_ids, len(grammars.pieces))
        self._matcher: LLMatcher | None = None
        self._marker_prefix = b"" if grammar.marker else None
        """The start of the marker that the output ends with, or None once the grammar applies."""
        self._mask = grammar.free_masks.get(b"", grammar.first_mask)
        self.seconds = 0.0
        """How long the latest mask held the engine's thread."""
        self._tokens_to_offload = 0.0
        self._consumed: Any = None
        """The tokens that the matcher has, as (the last, those before it)."""

    @property
    def is_costly(self) -> bool:
        """Whether the next mask is likely to be slow."""
        return self._tokens_to_offload > 0 or self._grammar.latest_mask_seconds > COSTLY_MASK_SECONDS

    @property
    def size(self) -> int:
        """About how many bytes a clone takes."""
        return (16 << 10) + 2 * self._grammar.source_length

    def clone(self) -> "Guide":
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def mask(self) -> Array:
        """The tokens that may come next, as `LogitEdit.mask` has them."""
        count, bits = len(self._grammars.pieces), np.frombuffer(self._mask, np.uint8, len(self._ending_mask))
        may_end = self._mask[count // 8] >> count % 8 & 1
        allowed: Array = bits | self._ending_mask if may_end else bits & ~self._ending_mask
        return allowed

    def advance(self, token: int) -> bool:
        """Takes in a token that is not an ending, and tells whether the text is complete."""
        if self._marker_prefix is not None:
            self._seek_marker(self._marker_prefix + self._grammars.pieces[token])
            return False
        began = time.thread_time()
        matcher = self._matcher = self._matcher or self._grammar.matcher.deep_copy()
        matcher.consume_token(token)
        self._mask = matcher.compute_bitmask()
        self._consumed = token, self._consumed
        self.seconds = self._grammar.latest_mask_seconds = seconds = time.thread_time() - began
        offloaded = seconds * OFFLOADED_TOKENS_PER_SECOND if seconds > COSTLY_MASK_SECONDS else 0.0
        self._tokens_to_offload = max(self._tokens_to_offload - 1, offloaded)
        if matcher.is_error():
            raise ValueError(f"the grammar cannot go on: {_cause(matcher.get_error())}")
        return self._mask == self._grammars.end_mask

    def advance_later(self, token: int) -> Future[bool]:
        """`advance`, on another thread. Nothing else may use the guide until that is done."""

        def advance() -> bool:
            is_complete, self.seconds = self.advance(token), 0
            return is_complete

        expected = max(self._tokens_to_offload / OFFLOADED_TOKENS_PER_SECOND, self._grammar.latest_mask_seconds)
        return self._grammar.queue.submit(advance, expected)

    def accepts(self, text: str) -> bool:
        """Whether the grammar accepts `text`, which is the output as a stop string cut it."""
        if marker := self._grammar.marker.decode():
            if marker not in text:
                return False
            text = text.partition(marker)[2]
        matcher, rest = self._rolled_back(text)
        return matcher.consume_tokens(self._grammars.tokenizer.greedy_tokenize(rest)) and matcher.is_accepting()

    def _rolled_back(self, text: str) -> tuple[LLMatcher, str]:
        """Returns a matcher that has consumed most of `text`, and the rest of the text.

        It rolls this guide's matcher back, since an ambiguous grammar takes long to read everything again.
        """
        pieces, taken, data = [], self._consumed, text.encode()
        while taken is not None:
            token, taken = taken
            pieces.append(self._grammars.pieces[token])
        whole = b"".join(reversed(pieces))
        length, dropped = len(whole), 0
        # Tokens are dropped until the rest ends within the text, and not in the middle of a UTF-8 character.
        while length > len(data) or (length and b"\x80" <= data[length : length + 1] < b"\xc0"):
            length, dropped = length - len(pieces[dropped]), dropped + 1
        if (
            self._matcher
            and whole[:length] == data[:length]
            and (matcher := self._matcher.deep_copy()).rollback(dropped)
        ):
            return matcher, data[length:].decode()
        return self._grammar.matcher.deep_copy(), text

    def _seek_marker(self, tail: bytes) -> None:
        grammar = self._grammar
        if tail.endswith(grammar.marker):
            self._marker_prefix, self._mask = None, grammar.first_mask
        else:
            self._marker_prefix = max(filter(tail.endswith, grammar.free_masks), key=len)
            self._mask = grammar.free_masks[self._marker_prefix]


def _kept_bytes(grammar: Grammar) -> int:
    size = max(KEPT_GRAMMAR_BYTES // MAX_KEPT_GRAMMARS, int(grammar.compile_seconds * BYTES_PER_COMPILE_SECOND))
    return min(size, KEPT_GRAMMAR_BYTES // 2)


def _cause(error: str) -> str:
    return error.replace("<non-verbose/>", "").strip()[:500]
