"""Tells a slow step from one that is stuck."""

import time

from spanwise.config import Capacity
from spanwise.core.step import Step
from spanwise.loading.loader import LoadedModel
from spanwise.options import EngineArgs

CPU_SECONDS, GPU_SECONDS = 20, 120  # for any step. On a GPU it may have to compile kernels first
TOWER_SECONDS = 60
CPU_OPERATIONS, GPU_OPERATIONS = 1e9, 1e12  # a second: far fewer than the slowest core, or GPU, manages


class Watchdog:
    """Times each step, which the engine's thread runs in a `with` block. Any thread may read `stall_message`."""

    def __init__(self, args: EngineArgs, model: LoadedModel, capacity: Capacity) -> None:
        shape, on_gpu = model.shape, model.kernels.on_gpu or args.ranks_are_actors
        self._is_fixed, self._break_even = args.step_timeout is not None, capacity.attention_break_even
        self._least = args.step_timeout or (GPU_SECONDS if on_gpu else CPU_SECONDS)
        speed = GPU_OPERATIONS if model.kernels.on_gpu else CPU_OPERATIONS
        self._seconds_per_row = 24 * shape.num_layers * shape.hidden_size**2 / speed
        self._step: tuple[float, float] | None = None
        """When the current step began, and how long it may take."""

    @property
    def stall_message(self) -> str | None:
        """The error to report while the current step is overdue, and otherwise None."""
        if (step := self._step) is None or (seconds := time.monotonic() - step[0]) <= step[1]:
            return None
        remedy = "If it is only slow, raise --step-timeout."
        return f"The engine seems stuck: a step has run for {seconds:.0f} seconds. {remedy}"

    def allow(self, step: Step) -> None:
        """Extends the current timeout by the time that this step's work may need."""
        if self._step is not None and not self._is_fixed:
            rows = sum([run.length * (1 + run.start / self._break_even) for run in step.runs])  # inf for an encoder
            extra = rows * self._seconds_per_row + (step.to_encode is not None) * TOWER_SECONDS
            self._step = self._step[0], self._least + extra

    def lift_timeout(self) -> None:
        """Lets the current command take any time, since that depends on the size of the weights or of its input."""
        self._step = None

    def __enter__(self) -> None:
        self._step = time.monotonic(), self._least

    def __exit__(self, *error: object) -> None:
        self._step = None
