"""Calls users' logits processors."""

import copy
import inspect
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spanwise.core.sequence import Sequence
from spanwise.sampling_params import LogitsProcessor
from spanwise.utils import checks
from spanwise.utils.logs import logger

_IS_BATCHED: WeakKeyDictionary[type, bool] = WeakKeyDictionary()
"""By class, the form that `Processor._find_form` found to run."""


@dataclass
class Processor:
    """A user's logits processor, with the form in which it is called."""

    function: LogitsProcessor
    takes_prompt: bool
    keywords: dict[str, Any]
    is_batched: bool = False
    """Whether the form is Transformers': `f(input_ids, scores)`, of `[1, length]` and `[1, vocabulary]`."""
    may_be_either: bool = False
    """Whether only a trial can tell, as people copy Transformers' base class and annotations for vLLM's form too."""

    @classmethod
    def bind(cls, function: LogitsProcessor, extra_args: dict[str, Any] | None) -> "Processor":
        """Tells `f(output_ids, logits)` from `f(prompt_ids, output_ids, logits)` by what it requires."""
        try:
            signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        except ValueError:  # compiled code may have none
            return cls(function, False, {})
        if _is_from_transformers(type(function).__call__):
            return cls(function, False, {}, is_batched=True)
        keywords = {"extra_args": extra_args or {}} if "extra_args" in signature.parameters else {}
        for count in (2, 3):
            try:
                signature.bind(*[None] * count, **keywords)
            except TypeError:
                continue
            if count == 3 or not inspect.isfunction(type(function).__call__):
                return cls(function, count == 3, keywords)
            inherits = any(map(_is_from_transformers, type(function).__mro__))
            declared = str(next(iter(signature.parameters.values())).annotation).lower()
            if "list[" in declared:
                return cls(function, False, keywords)
            return cls(function, False, keywords, inherits and "tensor" in declared, inherits or "tensor" in declared)
        expected = "callables of the form f(output_ids, logits) or f(prompt_ids, output_ids, logits)"
        raise checks.invalid("logits_processors", expected, function)

    def clone(self) -> "Processor":
        clone = getattr(self.function, "clone", None)
        return replace(self, function=clone()) if callable(clone) else self

    def apply(self, sequence: Sequence, logits: Tensor) -> None:
        """Edits one row of logits, `[vocabulary]`, in place."""
        prompt = sequence.prompt.token_ids
        if self.may_be_either:
            self.is_batched, self.may_be_either = self._find_form(prompt, logits), False
        logits.copy_(self._call(self.is_batched, prompt, sequence.output_ids, logits))

    def _call(self, is_batched: bool, prompt: list[int | None], output: list[int], logits: Tensor) -> Tensor:
        """Calls the function with copies, so that it may edit or keep anything that it is given."""
        ids: list[Any] = [list(prompt)] if self.takes_prompt else []
        if is_batched:
            known = [token for token in prompt if token is not None] + output
            ids, logits = [torch.tensor([known], dtype=torch.int64, device=logits.device)], logits[None]
        else:
            ids.append(list(output))
        result = self.function(*ids, logits.clone(), **self.keywords)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            returned = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise TypeError(f"a logits processor must return a tensor of shape {list(logits.shape)}, not {returned}")
        return result.detach().reshape(-1)

    def _find_form(self, prompt: list[int | None], logits: Tensor) -> bool:
        """Finds `is_batched` by trying copies. They get one output token, since with none either form may run."""

        def runs(is_batched: bool) -> bool:
            try:
                replace(self, function=_copied(self.function))._call(is_batched, prompt, [int(logits.argmax())], logits)
            except Exception:
                return False
            return True

        if (kind := type(self.function)) not in _IS_BATCHED:
            if not (forms := [is_batched for is_batched in (False, True) if runs(is_batched)]):
                return self.is_batched  # the real call then says what is wrong with it
            if len(forms) == 2:
                remedy = "wrap it in transformers.LogitsProcessorList"
                logger.warning("%s gets a list of the output's ids. For Transformers' form, %s.", kind.__name__, remedy)
            _IS_BATCHED[kind] = forms[0]
        return _IS_BATCHED[kind]


def _copied(processor: LogitsProcessor) -> LogitsProcessor:
    try:
        return copy.deepcopy(processor, {id(own): own for own in vars(processor).values() if _is_model(own)})
    except Exception:  # it holds a lock, a file or the like
        return copy.copy(processor)


def _is_model(value: Any) -> bool:
    """A network or an engine, which is too large to copy."""
    return isinstance(value, torch.nn.Module) or hasattr(type(value), "generate")


def _is_from_transformers(defined: Any) -> bool:
    return str(getattr(defined, "__module__", "")).startswith("transformers.")
