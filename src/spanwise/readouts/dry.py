"""DRY ("don't repeat yourself"), the repetition control devised by Philipp Emanuel Weidmann."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from spanwise.utils import checks
from spanwise.utils.lazy_imports import torch

LONGEST_MATCH = 50  # bounds the work; the penalty is overwhelming long before
MAX_BREAKERS = 64


class DryProcessor:
    """Penalises a token that would extend a repeat of earlier text, more the longer the repeat.

    Where the last n tokens occurred before, and n is at least `allowed_length`, the token that
    followed them loses `multiplier * base ** (n - allowed_length)`. A repeat never spans an
    embedding, or a token that contains one of `sequence_breakers`, which need the `tokenizer`.
    """

    def __init__(
        self,
        multiplier: float = 0.8,
        base: float = 1.75,
        allowed_length: int = 2,
        sequence_breakers: Sequence[str] = ("\n", ":", '"', "*"),
        window: int = 4096,
        *,
        tokenizer: Any = None,
    ) -> None:
        self._multiplier = checks.number("multiplier", multiplier, 0, 1000)
        self._base = checks.number("base", base, 1, 1000)
        self._allowed_length = checks.integer("allowed_length", allowed_length, 1, LONGEST_MATCH)
        self._window = checks.integer("window", window, 1)
        breakers = checks.strings("sequence_breakers", sequence_breakers)
        if len(breakers) > MAX_BREAKERS:
            raise checks.invalid("sequence_breakers", f"at most {MAX_BREAKERS} strings", breakers)

        @functools.cache
        def breaks(token: int | None) -> bool:
            text = "" if token is None or tokenizer is None else tokenizer.decode([token])
            return token is None or any(breaker in text for breaker in breakers)

        self._breaks = breaks

    def __call__(
        self, prompt_ids: Sequence[int | None], output_ids: Sequence[int], logits: "torch.Tensor"
    ) -> "torch.Tensor":
        context = [*prompt_ids, *output_ids][-self._window :]
        reach = 0
        while reach < min(LONGEST_MATCH, len(context)) and not self._breaks(context[-1 - reach]):
            reach += 1
        longest: dict[int, int] = {}
        for at, following in enumerate(context[1:] if reach >= self._allowed_length else ()):
            length = 0
            while length < reach and length <= at and context[at - length] == context[-1 - length]:
                length += 1
            if length >= self._allowed_length and following is not None and not self._breaks(following):
                longest[following] = max(length, longest.get(following, 0))
        penalties = [self._multiplier * math.pow(self._base, n - self._allowed_length) for n in longest.values()]
        logits[list(longest)] -= logits.new_tensor([min(penalty, 1e30) for penalty in penalties])
        return logits
