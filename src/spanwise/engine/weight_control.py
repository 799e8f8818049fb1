"""New weights, sleep and waking, as an engine offers them between steps."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from spanwise.core.errors import EngineAsleepError
from spanwise.engine.speculation.speculator import Speculator
from spanwise.kernels.memory import release_gpu_memory
from spanwise.kernels.writable import writable_tensors
from spanwise.loading.weight_update import UpdateChecker
from spanwise.runner.runner import ModelRunner
from spanwise.utils import checks
from spanwise.utils.logs import logger

TAGS = ("weights", "kv_cache")


class WeightControl:
    """Replaces a runner's weights, puts it to sleep and wakes it.

    A method's `restart` callback drops all that was computed so far. It is called once the arguments are validated.
    """

    def __init__(
        self, name: str, runner: ModelRunner, speculator: Speculator | None, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called after the weights have changed."""
        self._name, self._runner, self._speculator, self._on_change = name, runner, speculator, on_change
        self.asleep: set[str] = set()
        """Those of `TAGS` that have not been woken."""

    def obstacle(self, needs_cache: bool = True) -> str | None:
        """Why the model cannot be used now, or None."""
        if tags := self.asleep and [tag for tag in TAGS[: 1 + needs_cache] if tag in self.asleep]:
            return f"The engine is asleep: call wake_up, for the tags {tags}."
        if missing := self._runner.weights.missing:
            cause = self._runner.weights.why_missing
            return f"{len(missing)} tensors are missing, such as {min(missing)}. {cause}: send them to load_weights."
        return None

    def require(self, needs_cache: bool = True) -> None:
        if obstacle := self.obstacle(needs_cache):
            raise EngineAsleepError(obstacle)

    def load(self, pairs: Any, restart: Callable[[], None]) -> set[str]:
        tensors, names = self._checker.check(pairs)
        if tensors:
            restart()
            try:
                self._runner.load_weights(tensors)
            finally:
                self._on_change()
        return names

    def sleep(self, level: int, restart: Callable[[], None]) -> None:
        checks.integer("level", level, 1, 2)
        restart()
        self._runner.drop_weights(forgets=level == 2)
        if level == 2:
            self._on_change()
        self.asleep.add("weights")
        if "kv_cache" not in self.asleep:
            self.asleep.add("kv_cache")
            if self._speculator is not None:
                self._speculator.proposer.free_cache()
            self._runner.free_cache()
        release_gpu_memory()

    def wake_up(self, tags: Any) -> None:
        asked = TAGS if tags is None else [checks.choice("tags", tag, TAGS) for tag in checks.strings("tags", tags)]
        if "weights" in asked and "weights" in self.asleep:
            self._runner.settle()
            self.asleep.remove("weights")
        if "kv_cache" in asked and "kv_cache" in self.asleep:
            with writable_tensors():
                self._runner.allocate_cache()
            self.asleep.remove("kv_cache")
        if not self.asleep and (obstacle := self.obstacle()):
            logger.warning("%s Nothing can run until then.", obstacle)

    @cached_property
    def _checker(self) -> UpdateChecker:
        return UpdateChecker(self._name, self._runner.loaded)
