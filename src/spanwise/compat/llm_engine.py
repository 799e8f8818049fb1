"""vLLM's `LLMEngine`, which the caller steps, over the engine of an `LLM`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from spanwise.compat.configs import ModelConfig, VllmConfig
from spanwise.compat.keywords import takes_vllm_keywords
from spanwise.compat.remedies import missing_member
from spanwise.inputs import PromptType, Weights
from spanwise.lora.request import LoRARequest
from spanwise.options import EngineArgs
from spanwise.outputs import Output
from spanwise.pooling_params import PoolingParams
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks

if TYPE_CHECKING:
    from spanwise.llm import LLM

_DELEGATED_TO_LLM = {
    *("get_metrics", "get_supported_tasks", "get_tokenizer", "is_sleeping", "load_weights", "reset_mm_cache"),
    *("reset_prefix_cache", "sleep", "wake_up"),
}
_PATH_TO_MODEL = {"engine_core", "model_executor", "driver_worker", "worker", "model_runner", "model"}


class LLMEngine:
    """A stateless view of an `LLM`, whose methods for the cache, the weights and sleep it shares."""

    def __init__(self, llm: "LLM") -> None:
        self._llm = llm

    @classmethod
    @takes_vllm_keywords
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: Any = None) -> Self:
        from spanwise.llm import LLM

        return cls(LLM.from_engine_args(engine_args))

    @takes_vllm_keywords
    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        trace_headers: Any = None,
        priority: int = 0,
    ) -> str:
        """Queues a request, whose outputs `step` gives as `params.output_kind` says."""
        llm, processor = self._llm, self._llm._engine.input_processor
        build = processor.pooling_request if isinstance(params, PoolingParams) else processor.request
        request = build(
            checks.text("request_id", request_id), prompt, params, priority, tokenization_kwargs, lora_request
        )
        request.metrics.arrival_time = arrival_time or request.metrics.arrival_time
        with llm._locked():
            llm._engine.add(request)
            llm._stepped.add(request_id)
        return request_id

    def step(self) -> list[Output]:
        """Runs one step. If that is interrupted or fails, every unfinished request is dropped."""
        llm, engine = self._llm, self._llm._engine
        with llm._locked():
            if not llm._stepped:
                return []
            engine.weights.require()
            try:
                return engine.step()
            except BaseException:
                engine.reset()
                raise
            finally:
                llm._stepped &= engine.requests.keys()

    @takes_vllm_keywords
    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drops requests, which give no further output. Unknown ids are ignored."""
        with self._llm._locked():
            for id in self._llm._stepped & ({request_ids} if isinstance(request_ids, str) else set(request_ids)):
                self._llm._engine.abort(id)
                self._llm._stepped.remove(id)

    def get_num_unfinished_requests(self) -> int:
        return len(self._llm._stepped)

    def has_unfinished_requests(self) -> bool:
        return bool(self._llm._stepped)

    @property
    def vllm_config(self) -> VllmConfig:
        return self._llm._engine.input_processor.vllm_config

    @property
    def model_config(self) -> ModelConfig:
        return self.vllm_config.model_config

    @property
    def tokenizer(self) -> Any:
        return self._llm._engine.input_processor.parser.tokenizer

    def reload_weights(self, weights_iterator: Weights, is_checkpoint_format: bool = True) -> None:
        checks.choice("is_checkpoint_format", is_checkpoint_format, [True])
        self._llm.load_weights(weights_iterator)

    def reset_encoder_cache(self) -> None:
        self._llm.reset_mm_cache()

    def shutdown(self, timeout: float | None = None) -> None:
        self._llm.close()

    def __delattr__(self, name: str) -> None:
        """Scripts free a model by deleting what leads to it."""
        return self.shutdown() if name in _PATH_TO_MODEL else super().__delattr__(name)

    def __getattr__(self, name: str) -> Any:
        """Trainers send weights through `model_executor.driver_worker.model_runner.model`, which all lead here."""
        if name in _PATH_TO_MODEL:
            return self
        if name in _DELEGATED_TO_LLM:
            return getattr(self._llm, name)
        if name.endswith("_config") and name in vars(self.vllm_config):
            return getattr(self.vllm_config, name)
        raise missing_member(name) or AttributeError(f"LLMEngine has no {name} in Spanwise: see docs/from-vllm.md.")
