"""The options of an engine, under vLLM's names."""

import math
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from spanwise.core.errors import unsupported
from spanwise.pooling_params import PoolerConfig
from spanwise.utils import checks

LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")

QUANTISED_BITS = {"int8": 8, "int4": 4}
CHECKPOINT_SCHEMES = ("gptq", "gptq_marlin", "awq", "awq_marlin", "compressed-tensors")

_CHOICES: dict[str, tuple[str | None, ...]] = {
    "dtype": ("auto", "bfloat16", "float16", "half", "float32", "float"),
    "quantization": (None, *QUANTISED_BITS, *CHECKPOINT_SCHEMES),
    "kv_cache_dtype": ("auto", "float16", "bfloat16", "float32"),
    "load_format": ("auto", "safetensors", "pt", "hf", "dummy"),
    "tokenizer_mode": ("auto", "hf", "slow"),
    "logprobs_mode": LOGPROBS_MODES,
    "device": ("auto", "cpu", "cuda"),
    "model_impl": ("auto", "vllm", "spanwise", "terratorch", "transformers"),
    "io_processor_plugin": (None, "terratorch_segmentation", "prithvi_to_tiff"),
    "distributed_executor_backend": (None, "mp", "ray", "uni"),
    "scheduling_policy": ("fcfs", "priority"),
    "task": (None, "auto", "generate", "embed", "embedding", "classify", "score", "reward", "pooling", "encode"),
    "runner": ("auto", "generate", "pooling"),
    "convert": ("auto", "none", "embed", "classify"),
}
_POSITIVE = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "max_cpu_loras",
)


@dataclass(frozen=True)
class EngineArgs:
    """The keywords of `LLM`. See docs/configuration.md."""

    model: str
    _: KW_ONLY

    tokenizer: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    hf_token: str | bool | None = None
    hf_overrides: dict[str, Any] | Callable[[Any], Any] | None = None
    load_format: str = "auto"
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    device: str = "auto"
    model_impl: str = "auto"
    seed: int | None = 0

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    block_size: int | None = None
    enable_prefix_caching: bool | None = True
    enforce_eager: bool = False
    gpu_memory_utilization: float = 0.92
    speculative_config: dict[str, Any] | None = None
    max_cpu_loras: int | None = None
    request_memory_bytes: int = 1280 << 20
    step_timeout: float | None = None
    tensor_parallel_size: int = 1
    distributed_executor_backend: str | None = None

    generation_config: str = "auto"
    override_generation_config: dict[str, Any] | None = None
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    enable_prompt_embeds: bool = True
    enable_mm_embeds: bool = True
    limit_mm_per_prompt: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    allowed_local_media_path: str = ""
    allowed_media_domains: list[str] | None = None
    pooler_config: PoolerConfig | dict[str, Any] | None = None
    override_pooler_config: PoolerConfig | dict[str, Any] | None = None
    """Its older name."""

    # Accepted so that vLLM's scripts run. None of them can change a result here.
    task: str | None = None
    runner: str = "auto"
    convert: str = "auto"
    tokenizer_mode: str = "auto"
    trust_remote_code: bool = False
    scheduling_policy: str = "fcfs"
    enable_chunked_prefill: bool | None = None
    async_scheduling: bool | None = None
    swap_space: float = 0
    cpu_offload_gb: float = 0
    compilation_config: Any = None
    max_seq_len_to_capture: int | None = None
    disable_custom_all_reduce: bool = False
    disable_log_stats: bool = False
    io_processor_plugin: str | None = None
    enable_lora: bool = False
    max_loras: int = 1
    lora_dtype: str = "auto"
    fully_sharded_loras: bool = False
    max_lora_rank: int = 16

    # Refused by name unless left at their defaults.
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    logits_processors: Any = None

    @property
    def exact(self) -> bool:
        """Whether all arithmetic is in float32."""
        return self.dtype in ("float32", "float")

    @property
    def bits(self) -> int | None:
        """What to round the weights to, while loading."""
        return QUANTISED_BITS.get(self.quantization or "")

    @property
    def ranks_are_actors(self) -> bool:
        """Whether Ray places the layers. A model that is not split stays in the caller's process."""
        return self.distributed_executor_backend == "ray" and self.tensor_parallel_size > 1

    def __post_init__(self) -> None:
        for name in ("model", "tokenizer", "download_dir", "chat_template", "generation_config"):
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        checks.text("model", self.model)
        for name, options in _CHOICES.items():
            checks.choice(name, getattr(self, name), options)
        for name in _POSITIVE:
            checks.optional_integer(name, getattr(self, name), 1)
        if self.max_model_len != -1:
            checks.optional_integer("max_model_len", self.max_model_len, 1)
        checks.optional_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if not (self.hf_overrides is None or isinstance(self.hf_overrides, dict) or callable(self.hf_overrides)):
            raise checks.invalid("hf_overrides", "a dictionary or a function", self.hf_overrides)
        for name in ("override_generation_config", "limit_mm_per_prompt", "mm_processor_kwargs"):
            if not isinstance(getattr(self, name), dict | None):
                raise checks.invalid(name, "a dictionary", getattr(self, name))
        checks.integer("request_memory_bytes", self.request_memory_bytes, 1 << 20)
        if self.step_timeout is not None:
            checks.number("step_timeout", self.step_timeout, 0, math.inf, above_low=True)
        checks.integer("max_logprobs", self.max_logprobs, -1)
        checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        if self.logits_processors:
            remedy = "pass callables with each request, as SamplingParams(logits_processors=[...])"
            raise unsupported("logits_processors", remedy)
        checks.integer(
            "tensor_parallel_size",
            self.tensor_parallel_size,
            1,
            1 if self.distributed_executor_backend == "uni" else 4096,
        )
        for name in ("pipeline_parallel_size", "data_parallel_size"):
            if getattr(self, name) != 1:
                raise unsupported(name, "use tensor_parallel_size, or replicas")


@dataclass(frozen=True, kw_only=True)
class AsyncEngineArgs(EngineArgs):
    enable_log_requests: bool = False
    disable_log_requests: bool = True
    """The older spelling. Requests are logged only if `enable_log_requests` is set."""
