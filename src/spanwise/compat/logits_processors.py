"""vLLM's engine-wide logits processors. Each sequence gets an instance of its own, which sees a batch of one."""

import enum
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from spanwise.compat.configs import VllmConfig
from spanwise.core.errors import InvalidInputError
from spanwise.readouts.processors import Processor
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks

T = TypeVar("T")
RequestLogitsProcessor = Callable[..., Tensor]


class MoveDirectionality(enum.Enum):
    UNIDIRECTIONAL = enum.auto()
    SWAP = enum.auto()


@dataclass(frozen=True)
class BatchUpdate:
    """A processor gets just one update, which adds its sequence as row 0. Nothing is ever removed or moved."""

    batch_size: int
    removed: Sequence[int]
    added: Sequence[tuple[int, SamplingParams, list[Any], list[int]]]
    """Each is a row, its parameters, its prompt's ids, and a list of its output's ids that grows."""
    moved: Sequence[tuple[int, int, MoveDirectionality]]


class LogitsProcessor(ABC):
    @abstractmethod
    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None: ...

    @classmethod  # noqa: B027
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        """Raises `ValueError` to refuse a request."""

    @abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None: ...

    @abstractmethod
    def apply(self, logits: Tensor) -> Tensor:
        """Takes and returns logits of shape `[rows, vocabulary]`."""


class AdapterLogitsProcessor(LogitsProcessor):
    """Makes a callable for each request, of the kind that `SamplingParams.logits_processors` takes."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        self.req_info: dict[int, Callable[[Tensor], Tensor]] = {}

    @abstractmethod
    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None: ...

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        def bind(params: SamplingParams, prompt: list[Any], output: list[int]) -> Callable[[Tensor], Tensor] | None:
            if (function := self.new_req_logits_processor(params)) is None:
                return None
            ids = [prompt, output] if Processor.bind(function, None).takes_prompt else [output]
            return lambda row: function(*ids, row)

        process_dict_updates(self.req_info, batch_update, bind)

    def apply(self, logits: Tensor) -> Tensor:
        for row, function in self.req_info.items():
            logits[row] = function(logits[row])
        return logits


def process_dict_updates(
    req_entries: dict[int, T],
    batch_update: BatchUpdate | None,
    new_state: Callable[[SamplingParams, list[Any], list[int]], T | None],
) -> bool:
    """Gives each added row its state, unless that is None. Tells whether any got one."""
    states = {row: new_state(*request) for row, *request in (batch_update.added if batch_update else ())}  # type: ignore[arg-type]
    req_entries |= (added := {row: state for row, state in states.items() if state is not None})
    return bool(added)


class _ForOneSequence:
    """The per-request processor that runs an engine-wide one. A fork starts a new instance on the tokens so far."""

    def __init__(self, kind: type[LogitsProcessor], config: VllmConfig, params: SamplingParams) -> None:
        self._kind, self._config, self._params = kind, config, params
        self._instance: LogitsProcessor | None = None
        self._output_ids: list[int] = []

    def clone(self) -> "_ForOneSequence":
        return _ForOneSequence(self._kind, self._config, self._params)

    def __call__(self, prompt_ids: list[Any], output_ids: list[int], logits: Tensor) -> Tensor:
        self._output_ids[:], update = output_ids, None
        if self._instance is None:
            self._instance = self._kind(self._config, logits.device, False)
            update = BatchUpdate(1, (), [(0, self._params, prompt_ids, self._output_ids)], ())
        self._instance.update_state(update)
        return self._instance.apply(logits[None])[0]


class EngineProcessors:
    """The `logits_processors` option: classes, or their names as "module:Class"."""

    def __init__(self, given: Any, config: VllmConfig) -> None:
        self._kinds, self._config = list(map(_resolved, checks.items("logits_processors", given, "classes"))), config

    def for_request(self, params: SamplingParams) -> list[Callable[..., Tensor]]:
        try:
            for kind in self._kinds:
                kind.validate_params(params)
        except ValueError as error:
            raise InvalidInputError(str(error), "extra_args") from error
        return [_ForOneSequence(kind, self._config, params) for kind in self._kinds]


def _resolved(given: Any) -> type[LogitsProcessor]:
    """The class that an item of `logits_processors` is, or names."""
    try:
        kind = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise checks.refusal(
            "logits_processors", f"logits_processors cannot load {given!r} ({error})", "name a class as module:name"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, LogitsProcessor)):
        problem = f"logits_processors holds {checks.shown(given)}, which is not a subclass of vLLM's LogitsProcessor"
        raise checks.refusal("logits_processors", problem, "pass such a class here, or a function in SamplingParams")
    return kind
