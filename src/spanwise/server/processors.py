"""The logits processors that requests may pick, by the names that the operator gave them."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.sampling_params import LogitsProcessor
from spanwise.server.openai.protocol import ProcessorCall
from spanwise.utils import checks

FIELD = "logits_processors"


class ProcessorRegistry:
    """The factories of logits processors. Their modules are imported at start-up: a request can never name one."""

    def __init__(self, entries: list[str]) -> None:
        self._factories: dict[str, Callable[..., Any]] = {"dry": _dry} | dict(map(_load, entries))

    def build(self, call: str | ProcessorCall, tokenizer: Any) -> LogitsProcessor:
        """Calls the factory that a request names, with the request's arguments."""
        call = ProcessorCall(name=call) if isinstance(call, str) else call
        factory = self._factories[checks.choice(FIELD, call.name, self._factories)]
        args, named = ([], call.args) if isinstance(call.args, dict) else (call.args or [], {})
        keywords = named | (call.kwargs or {})
        try:
            if "tokenizer" in inspect.signature(factory).parameters:
                keywords["tokenizer"] = tokenizer
            processor: LogitsProcessor = factory(*args, **keywords)
        except Exception as error:
            message = f"The processor {call.name!r} in {FIELD} refuses its arguments: {error}"
            raise InvalidInputError(message, FIELD) from None
        return processor


def _dry(*args: Any, tokenizer: Any, **keywords: Any) -> LogitsProcessor:
    from spanwise.readouts.dry import DryProcessor  # it works on tensors, and so imports PyTorch

    return DryProcessor(*args, **keywords | {"tokenizer": tokenizer})


def _load(entry: str) -> tuple[str, Callable[..., Any]]:
    name, _, target = entry.partition("=")
    if not name or ":" not in target:
        problem = f"--logits-processors has {checks.shown(entry)}, which lacks a name or a factory"
        raise checks.refusal("--logits-processors", problem, "write name=module:factory")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # where an operator's own module most likely is
    try:
        factory = pkgutil.resolve_name(target)
    except Exception as error:
        raise InvalidInputError(f"--logits-processors cannot import {target}: {error}", FIELD) from error
    if not callable(factory):
        raise checks.invalid("--logits-processors", "a function or class that makes a processor", target)
    return name, factory
