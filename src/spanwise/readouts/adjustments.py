"""The edits that a request makes to a row of logits before a token is drawn."""

import copy
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.core.readout import LogitEdit
from spanwise.core.span import Prompt
from spanwise.kernels.dtypes import Array
from spanwise.readouts.thinking_budget import ThinkingBudget
from spanwise.sampling_params import SamplingParams

if TYPE_CHECKING:
    from spanwise.readouts.processors import Processor

SECONDS_PER_ID = 1e-7  # of Python, for each id that is listed in a step's edits


def token_mask(ids: Iterable[int], vocab_size: int) -> Array:
    """A bitmask that allows only `ids`: uint8 `[ceil(vocab_size / 8)]`, as in `LogitEdit.mask`."""
    allowed = np.zeros(vocab_size, bool)
    allowed[list(ids)] = True
    return np.packbits(allowed, bitorder="little")


class Bans:
    """The tokens that may not come next. It has no state, so forks share it."""

    def __init__(
        self, params: SamplingParams, vocab_size: int, ending_ids: set[int], bad_words: list[list[int]]
    ) -> None:
        self._min_tokens, self._ending_ids, self._bad_words = params.min_tokens, list(ending_ids), bad_words
        self._biased_out = [token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf]
        self.size = len(bad_words) + len(self._biased_out) + len(ending_ids) * bool(params.min_tokens)
        self.vocab_size, allowed = vocab_size, params.allowed_token_ids
        self.mask = None if allowed is None else token_mask(allowed, vocab_size)

        banned = set(self.banned_after([]))
        if all(token in banned for token in allowed or range(vocab_size)):
            raise InvalidInputError(
                "allowed_token_ids, bad_words, logit_bias and min_tokens together ban every token: relax one.",
                "allowed_token_ids",
            )

    def banned_after(self, output_ids: list[int]) -> list[int]:
        """The tokens that `bad_words`, a bias of minus infinity and `min_tokens` ban after this output."""
        completing = [
            word[-1] for word in self._bad_words if len(word) == 1 or output_ids[1 - len(word) :] == word[:-1]
        ]
        return completing + self._biased_out + (self._ending_ids if len(output_ids) < self._min_tokens else [])


class SeenTokens:
    """A sequence's distinct tokens, and how often each was generated, in the arrays that the kernel reads."""

    def __init__(self, prompt_ids: Iterable[int]) -> None:
        self._places = {token: place for place, token in enumerate(prompt_ids)}
        self._ids: Array = np.array(list(self._places), np.int32)
        self._counts: Array = np.zeros(len(self._places), np.float32)

    def copy(self) -> "SeenTokens":
        other = copy.copy(self)
        other._places, other._ids, other._counts = self._places.copy(), self._ids.copy(), self._counts.copy()
        return other

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self._places))) == len(self._ids):
            self._ids, self._counts = (np.pad(own, (0, 64 + place // 4)) for own in (self._ids, self._counts))
        self._ids[place] = token
        self._counts[place] += 1

    def arrays(self) -> tuple[Array, Array]:
        return self._ids[: len(self._places)], self._counts[: len(self._places)]


class Adjustments:
    """One sequence's bias, bans, logits processors and penalties, which apply in that order."""

    def __init__(self, params: SamplingParams, prompt: Prompt, bans: Bans, budget: ThinkingBudget | None) -> None:
        self._bans, self._budget = bans, budget
        self._penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self.processors: list[Processor] = []
        if params.logits_processors:
            from spanwise.readouts import processors  # which needs PyTorch

            self.processors = [processors.Processor.bind(each, params.extra_args) for each in params.logits_processors]
        bias = params.logit_bias or {}
        self._bias = [(np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32))] if bias else []
        repeated = set(prompt.token_ids) if params.repetition_penalty != 1 else ()
        is_penalised = self._penalties != (1, 0, 0)
        self._seen = SeenTokens(token for token in repeated if token is not None) if is_penalised else None
        edits = (bias, params.allowed_token_ids, params.bad_words, params.min_tokens, self.processors, budget)
        self.active = is_penalised or any(edits)
        self.seconds = (len(bias) + bans.size) * SECONDS_PER_ID
        """About how long the bias and the bans take to apply, each step."""

    def clone(self) -> "Adjustments":
        other = copy.copy(self)
        other.processors = [processor.clone() for processor in self.processors]
        other._seen = self._seen and self._seen.copy()
        return other

    def record(self, token: int) -> None:
        """Counts a generated token, for the penalties."""
        if self._seen is not None:
            self._seen.add(token)

    def release(self) -> None:
        self.processors, self._seen = [], None

    def first_edit(self, row: int, output_ids: list[int]) -> LogitEdit:
        """The edit before the logits processors. With no processors, it is the only one."""
        if (forced := self._forced_edit(row, output_ids)) is not None:
            return forced
        seen = None if self._seen is None or self.processors else self._seen.arrays()
        return LogitEdit(row, self._bans.mask, self._bias + self._banned(output_ids), seen, self._penalties)

    def last_edit(self, row: int, output_ids: list[int], grammar_mask: Array | None) -> LogitEdit:
        """The edit after the logits processors: the penalties, and again every ban, since they may have lifted one."""
        if (forced := self._forced_edit(row, output_ids)) is not None:
            return forced
        masks = [mask for mask in (self._bans.mask, grammar_mask) if mask is not None]
        mask = np.bitwise_and.reduce(masks) if masks else None
        seen = None if self._seen is None else self._seen.arrays()
        return LogitEdit(row, mask, self._banned(output_ids), seen, self._penalties)

    def _forced_edit(self, row: int, output_ids: list[int]) -> LogitEdit | None:
        """The edit that allows only the token that the thinking budget forces, if it forces one."""
        token = self._budget.forced_token(output_ids) if self._budget else None
        return None if token is None else LogitEdit(row, token_mask([token], self._bans.vocab_size))

    def _banned(self, output_ids: list[int]) -> list[tuple[Array, Array]]:
        banned = self._bans.banned_after(output_ids)
        return [(np.array(banned, np.int32), np.full(len(banned), -math.inf, np.float32))] if banned else []
