"""Calls users' logits processors."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spanwise.core.sequence import Sequence
from spanwise.sampling_params import LogitsProcessor
from spanwise.utils import checks


@dataclass
class Processor:
    function: LogitsProcessor
    takes_prompt: bool
    keywords: dict[str, Any]
    is_batched: bool = False
    """Whether it is Transformers' kind: `f(input_ids, scores)`, of `[1, length]` and `[1, vocabulary]`."""
    may_be_either: bool = False
    """Users subclass Transformers' class for both kinds. If the first call of such a one fails, it is the other."""

    @classmethod
    def bind(cls, function: LogitsProcessor, extra_args: dict[str, Any] | None) -> "Processor":
        """Tells `f(output_ids, logits)` from `f(prompt_ids, output_ids, logits)` by what it requires."""
        try:
            signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        except ValueError:  # compiled code may have none
            return cls(function, False, {})
        keywords = {"extra_args": extra_args or {}} if "extra_args" in signature.parameters else {}
        if _is_from_transformers(type(function).__call__):
            return cls(function, False, {}, is_batched=True)
        for count in (2, 3):
            try:
                signature.bind(*[None] * count, **keywords)
            except TypeError:
                continue
            if count == 2 and any(map(_is_from_transformers, type(function).__mro__)):
                declared = str(next(iter(signature.parameters.values())).annotation)
                return cls(function, False, keywords, is_batched="Tensor" in declared, may_be_either=True)
            return cls(function, count == 3, keywords)
        expected = "callables of the form f(output_ids, logits) or f(prompt_ids, output_ids, logits)"
        raise checks.invalid("logits_processors", expected, function)

    def clone(self) -> "Processor":
        clone = getattr(self.function, "clone", None)
        return replace(self, function=clone()) if callable(clone) else self

    def apply(self, sequence: Sequence, logits: Tensor) -> None:
        if not self.may_be_either:
            return self._call(sequence, logits)
        self.may_be_either, attributes = False, vars(self.function).copy()
        try:
            self._call(sequence, logits)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            vars(self.function).update(attributes)  # it may have counted that call
            self.is_batched = not self.is_batched
            with suppress(Exception):  # if both ways fail, the first error is the one to report
                return self._call(sequence, logits)
            raise

    def _call(self, sequence: Sequence, logits: Tensor) -> None:
        """It gets copies, so it may edit or keep anything that it is given."""
        ids: list[Any] = [list(sequence.prompt.token_ids)] if self.takes_prompt else []
        if self.is_batched:
            known = [token for token in sequence.prompt.token_ids if token is not None] + sequence.output_ids
            ids, logits = [torch.tensor([known], dtype=torch.int64, device=logits.device)], logits[None]
        else:
            ids.append(list(sequence.output_ids))
        result = self.function(*ids, logits.clone(), **self.keywords)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            returned = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise TypeError(f"a logits processor must return a tensor of shape {list(logits.shape)}, not {returned}")
        logits.copy_(result.detach())


def _is_from_transformers(defined: Any) -> bool:
    return str(getattr(defined, "__module__", "")).startswith("transformers.")
