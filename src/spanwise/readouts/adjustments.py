"""The edits that a request makes to a row of logits before a token is drawn."""

import copy
import math
from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spanwise.core.errors import InvalidInputError
from spanwise.core.sequence import Sequence
from spanwise.core.span import Prompt
from spanwise.readouts.processors import Processor
from spanwise.sampling_params import SamplingParams

if TYPE_CHECKING:
    from spanwise.readouts.grammars import Guide


class Bans:
    """The tokens that may not come next. It has no state, so forks share it."""

    def __init__(
        self, params: SamplingParams, vocab_size: int, ending_ids: set[int], bad_words: list[list[int]]
    ) -> None:
        self._min_tokens, self._ending_ids, self._bad_words = params.min_tokens, list(ending_ids), bad_words
        self._biased_out = [token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf]
        self.allowed = params.allowed_token_ids
        self._allowed = None if self.allowed is None else torch.tensor(self.allowed)

        banned = set(self.banned_after([]))
        if all(token in banned for token in self.allowed or range(vocab_size)):
            raise InvalidInputError(
                "allowed_token_ids, bad_words, logit_bias and min_tokens together ban every token: relax one.",
                "allowed_token_ids",
            )

    def apply(self, output_ids: list[int], logits: Tensor) -> None:
        if self._allowed is not None:
            self._allowed = allowed = self._allowed.to(logits.device)
            kept = logits[allowed]
            logits.fill_(-math.inf)[allowed] = kept
        if banned := self.banned_after(output_ids):
            logits[banned] = -math.inf

    def banned_after(self, output_ids: list[int]) -> list[int]:
        completing = [
            word[-1] for word in self._bad_words if len(word) == 1 or output_ids[1 - len(word) :] == word[:-1]
        ]
        return completing + self._biased_out + (self._ending_ids if len(output_ids) < self._min_tokens else [])


class Adjustments:
    """One sequence's bias, bans, processors and penalties, applied in that order."""

    def __init__(self, params: SamplingParams, prompt: Prompt, bans: Bans) -> None:
        self._params, self._bans = params, bans
        self._processors = [Processor.bind(function, params.extra_args) for function in params.logits_processors or ()]
        self._bias = None
        if bias := params.logit_bias:
            self._bias = torch.tensor(list(bias)), torch.tensor(list(bias.values()), dtype=torch.float32)
        penalised = set(prompt.token_ids) - {None} if params.repetition_penalty != 1 else ()
        self._prompt_ids = torch.tensor(list(penalised), dtype=torch.int64)
        self._counts: Counter[int] = Counter()
        self._penalises = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        edits = (bias, params.allowed_token_ids, params.bad_words, params.min_tokens, self._processors)
        self.active = bool(self._penalises or any(edits))

    def clone(self) -> "Adjustments":
        other = copy.copy(self)
        other._processors = [processor.clone() for processor in self._processors]
        other._counts = self._counts.copy()
        return other

    def record(self, token: int) -> None:
        if self._penalises:
            self._counts[token] += 1

    def release(self) -> None:
        self._processors, self._counts = [], Counter()

    def apply(self, sequence: Sequence, logits: Tensor, guide: "Guide | None") -> None:
        if self._bias is not None:
            ids, addends = (column.to(logits.device) for column in self._bias)
            logits[ids] += addends
        self._bans.apply(sequence.output_ids, logits)
        if self._processors:
            for processor in self._processors:
                processor.apply(sequence, logits)
            self._bans.apply(sequence.output_ids, logits)  # a processor may have lifted one
            if guide is not None:
                guide.apply(logits)
        if self._penalises:
            self._penalise(logits)

    def _penalise(self, logits: Tensor) -> None:
        params = self._params
        generated = torch.tensor(list(self._counts), dtype=torch.int64, device=logits.device)
        if (penalty := params.repetition_penalty) != 1:
            seen = torch.cat([self._prompt_ids.to(logits.device), generated])
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        counts = logits.new_tensor(list(self._counts.values()))
        logits[generated] -= counts * params.frequency_penalty + params.presence_penalty
