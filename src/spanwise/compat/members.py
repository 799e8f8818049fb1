"""The members of vLLM's `AsyncLLM` that only its programs need, and those that its `LLM` shares."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from spanwise.compat.configs import ModelConfig, VllmConfig
from spanwise.compat.remedies import WithRemedies
from spanwise.engine.input_processor import InputProcessor

if TYPE_CHECKING:
    from spanwise.async_llm import AsyncLLM

T = TypeVar("T")


class Overridable(Generic[T]):
    """A property that an instance's own attribute hides, since programs' subclasses set attributes of these names."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return cast(T, self) if instance is None else self._read(instance)


class Members(WithRemedies):
    """The properties that `LLM` and `AsyncLLM` share."""

    def _get_input_processor(self) -> InputProcessor:
        raise NotImplementedError  # as an ABC, its metaclass would clash with that of a program's subclass

    @Overridable
    def vllm_config(self) -> VllmConfig:
        return self._get_input_processor().vllm_config

    @Overridable
    def model_config(self) -> ModelConfig:
        return self._get_input_processor().vllm_config.model_config

    @Overridable
    def supported_tasks(self) -> tuple[str, ...]:
        return self._get_input_processor().tasks


class AsyncLLMMembers(Members):
    """A base of `AsyncLLM`."""

    @Overridable
    def tokenizer(self) -> Any:
        return self._get_input_processor().parser.tokenizer

    @Overridable
    def is_stopped(self) -> bool:
        return cast("AsyncLLM", self).errored

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.supported_tasks

    def get_num_unfinished_requests(self) -> int:
        stats = cast("AsyncLLM", self).get_stats()
        return stats.num_running_reqs + stats.num_waiting_reqs

    async def reset_mm_cache(self) -> None:
        await cast("AsyncLLM", self)._between_steps(lambda engine: engine.input_processor.forget_images())

    reset_encoder_cache = reset_mm_cache

    def _get_input_processor(self) -> InputProcessor:
        return cast("AsyncLLM", self).input_processor
