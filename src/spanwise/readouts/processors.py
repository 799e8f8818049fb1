"""Calls users' logits processors."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spanwise.core.sequence import Sequence
from spanwise.sampling_params import LogitsProcessor
from spanwise.utils import checks


@dataclass(frozen=True)
class Processor:
    function: LogitsProcessor
    takes_prompt: bool
    keywords: dict[str, Any]
    is_batched: bool = False
    """Whether it is Transformers' kind: `f(input_ids, scores)`, of `[1, length]` and `[1, vocabulary]`."""

    @classmethod
    def bind(cls, function: LogitsProcessor, extra_args: dict[str, Any] | None) -> "Processor":
        """Tells `f(output_ids, logits)` from `f(prompt_ids, output_ids, logits)` by what it requires."""
        try:
            signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        except ValueError:  # compiled code may have none
            return cls(function, False, {})
        if _is_for_transformers(function, signature):
            return cls(function, True, {}, is_batched=True)
        keywords = {"extra_args": extra_args or {}} if "extra_args" in signature.parameters else {}
        for count in (2, 3):
            try:
                signature.bind(*[None] * count, **keywords)
            except TypeError:
                continue
            return cls(function, count == 3, keywords)
        expected = "callables of the form f(output_ids, logits) or f(prompt_ids, output_ids, logits)"
        raise checks.invalid("logits_processors", expected, function)

    def clone(self) -> "Processor":
        clone = getattr(self.function, "clone", None)
        return replace(self, function=clone()) if callable(clone) else self

    def apply(self, sequence: Sequence, logits: Tensor) -> None:
        # It gets copies, so it may edit or keep anything that it is given.
        prompt = [list(sequence.prompt.token_ids)] if self.takes_prompt else []
        if self.is_batched:
            ids, logits = [token for token in prompt[0] if token is not None] + sequence.output_ids, logits[None]
            result = self.function(torch.tensor([ids], dtype=torch.int64, device=logits.device), logits.clone())
        else:
            result = self.function(*prompt, list(sequence.output_ids), logits.clone(), **self.keywords)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            returned = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise TypeError(f"a logits processor must return a tensor of shape {list(logits.shape)}, not {returned}")
        logits.copy_(result.detach())


def _is_for_transformers(function: LogitsProcessor, signature: inspect.Signature) -> bool:
    """Some processors for vLLM inherit from Transformers' class too, but name other arguments, or ask for a list."""
    if not any(kind.__module__.startswith("transformers.") for kind in type(function).__mro__):
        return False
    first = signature.parameters.get("input_ids")
    return list(signature.parameters)[:2] == ["input_ids", "scores"] and "list[" not in str(first).lower()
