"""The members of vLLM's `LLM` that only its programs need."""

from typing import TYPE_CHECKING, Self, cast

from spanwise.compat.llm_engine import LLMEngine
from spanwise.compat.members import Members, Overridable
from spanwise.engine.input_processor import InputProcessor
from spanwise.options import EngineArgs
from spanwise.utils.declarations import options_of

if TYPE_CHECKING:
    from spanwise.compat.metrics import Metric
    from spanwise.llm import LLM


class LLMMembers(Members):
    """A base of `LLM`."""

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**{name: getattr(engine_args, name) for name in options_of(EngineArgs)})

    @Overridable
    def llm_engine(self) -> LLMEngine:
        return LLMEngine(cast("LLM", self))

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.supported_tasks

    def get_world_size(self, include_dp: bool = True) -> int:
        return int(self.vllm_config.parallel_config.world_size)

    def get_metrics(self) -> "list[Metric]":
        """What a server gives at /metrics. As in vLLM, it needs `disable_log_stats=False`."""
        from spanwise.compat.metrics import snapshot

        return snapshot(cast("LLM", self)._engine.stat_logger)

    def reset_mm_cache(self) -> None:
        self._get_input_processor().forget_images()

    def __delattr__(self, name: str) -> None:
        """Scripts free a model with `del llm.llm_engine`."""
        if name == "llm_engine" and name not in vars(self):
            return cast("LLM", self).close()
        super().__delattr__(name)

    def _get_input_processor(self) -> InputProcessor:
        return cast("LLM", self)._engine.input_processor
