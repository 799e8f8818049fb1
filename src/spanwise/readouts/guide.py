"""Follows one sequence through a compiled grammar, and masks the tokens that cannot come next."""

import copy
import time
from concurrent.futures import Future
from typing import Any

import numpy as np
from llguidance import LLMatcher

from spanwise.kernels.dtypes import Array
from spanwise.readouts.adjustments import token_mask
from spanwise.readouts.grammars import Grammar, Grammars, error_cause

COSTLY_MASK_SECONDS = 0.01  # most take a hundredth of this, and an ambiguous grammar's take seconds
OFFLOADED_TOKENS_PER_SECOND = 1000
"""For each second that a slow mask takes, this many of its sequence's next masks go to another thread."""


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
            raise ValueError(f"the grammar cannot go on: {error_cause(matcher.get_error())}")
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
