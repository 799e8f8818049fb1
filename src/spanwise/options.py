"""The engine's options, under vLLM's names. Every program imports this file at start-up, so it imports little."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from spanwise.compat.engine_args import FromCommandLine, takes_vllm_options
from spanwise.core.errors import unsupported
from spanwise.pooling_params import PoolerConfig
from spanwise.utils import checks
from spanwise.utils.declarations import check_options, dictionary, option

LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")

QUANTISED_BITS = {"int8": 8, "int4": 4}
CHECKPOINT_SCHEMES = (
    *("gptq", "gptq_marlin", "awq", "awq_marlin", "compressed-tensors"),
    *("fp8", "fbgemm_fp8", "mxfp4", "gguf"),
)


def _dictionary_or_function(name: str, value: Any) -> None:
    if not (isinstance(value, dict) or callable(value)):
        raise checks.invalid(name, "a dictionary or a function", value)


def _refuse_parallelism(name: str, value: Any) -> None:
    if value != 1:
        raise unsupported(name, "use tensor_parallel_size, or replicas")


@takes_vllm_options
@dataclass(frozen=True)
class EngineArgs(FromCommandLine):
    """The keywords of `LLM`, which are also the engine's command-line flags. See docs/configuration.md.

    It takes vLLM's other options too, as `compat/options.py` lists them.
    """

    model: str
    """A Hub name, a folder or a GGUF file."""
    _: KW_ONLY

    # Loading.
    tokenizer: str | None = option(
        None, "another Hub name, folder or GGUF file to take the tokenizer from", is_path=True
    )
    mmproj: str | None = option(
        None, "the file with a GGUF model's vision tower, if it is not the one beside the model", is_path=True
    )
    revision: str | None = option(None, "the model's branch, tag or commit on the Hub")
    tokenizer_revision: str | None = option(None, "the tokenizer's branch, tag or commit on the Hub")
    download_dir: str | None = option(None, "the folder where downloads are cached", is_path=True)
    hf_token: str | bool | None = option(None, "an access token for the Hub")
    hf_overrides: dict[str, Any] | Callable[[Any], Any] | None = option(
        None, "fields of config.json to replace", check=_dictionary_or_function
    )
    load_format: str = option(
        "auto",
        "the weight files to read; dummy is random weights",
        choices=("auto", "safetensors", "pt", "hf", "gguf", "dummy"),
    )
    skip_tokenizer_init: bool = option(False, "load no tokenizer, and take token ids and embeddings only")
    chat_template: str | None = option(None, "a Jinja template, or a file that holds one", is_path=True)
    dtype: str = option(
        "auto",
        "the precision of the KV cache and the arithmetic; only bfloat16 may round the weights too",
        choices=("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    quantization: str | None = option(
        None,
        "int8 and int4 quantise the weights as they load; the others name a checkpoint's own scheme",
        choices=(*QUANTISED_BITS, *CHECKPOINT_SCHEMES),
        short_flag="-q",
    )
    kv_cache_dtype: str = option(
        "auto", "the precision of the KV cache", choices=("auto", "float16", "bfloat16", "float32", "int8")
    )
    device: str = option("auto", "where the model runs", choices=("auto", "cpu", "cuda"))
    model_impl: str = option(
        "auto",
        "transformers forces the Transformers fallback",
        choices=("auto", "vllm", "spanwise", "terratorch", "transformers"),
    )
    seed: int | None = option(0, "seeds the requests that have no seed", low=-(2**63), high=2**64 - 1)

    # Capacity and execution.
    max_model_len: int | None = option(None, "the longest context in tokens, or auto for what fits", low=1, also=-1)
    max_num_seqs: int | None = option(None, "the most sequences that run in one step", low=1)
    max_num_batched_tokens: int | None = option(None, "the most tokens that are computed in one step", low=1)
    kv_cache_memory_bytes: int | None = option(None, "the size of the KV cache in bytes", low=1)
    num_gpu_blocks_override: int | None = option(None, "the size of the KV cache in blocks, on any device", low=1)
    block_size: int | None = option(None, "tokens in a KV cache block, rounded up to a multiple of 16", low=1)
    enable_prefix_caching: bool | None = option(True, "reuse the KV cache of prefixes that were already computed")
    enforce_eager: bool = option(False, "call kernels one by one instead of replaying them; no result changes")
    gpu_memory_utilization: float = option(0.92, "the fraction of a GPU's memory to use", above=0, high=1)
    speculative_config: dict[str, Any] | None = option(
        None,
        'speculative decoding, as in {"method": "self"}, {"method": "ngram"} or {"model": "a/draft-model"}',
        short_flag="-sc",
    )
    max_cpu_loras: int | None = option(None, "the most LoRA adapters that are kept in memory", low=1)
    request_memory_bytes: int | None = option(
        None,
        "a server's memory budget for inputs and replies; if unset 1280 MiB, or more for large images",
        low=1 << 20,
    )
    step_timeout: float | None = option(
        None, "seconds after which a step counts as stuck; if unset 20, and more for a large step", above=0
    )
    tensor_parallel_size: int = option(
        1, "split each layer over this many GPUs, or groups of cores", low=1, high=4096, short_flag="-tp"
    )
    distributed_executor_backend: str | None = option(
        None,
        "where tensor-parallel ranks run: mp on this machine, or ray on a cluster",
        choices=("external_launcher", "mp", "ray", "uni"),
    )

    # What requests may send and ask for.
    generation_config: str = option(
        "auto", "sampling defaults: auto for the checkpoint's, vllm to ignore those, or a folder", is_path=True
    )
    override_generation_config: dict[str, Any] | None = option(None, "sampling defaults to replace", check=dictionary)
    max_logprobs: int = option(20, "the most logprobs that are reported for a position, or -1 for no cap", low=-1)
    logprobs_mode: str = option("raw_logprobs", "what is reported as logprobs", choices=LOGPROBS_MODES)
    return_sampling_mask: bool = option(False, has_flag=False)
    """Fills `CompletionOutput.sampling_mask`, which trainers renormalise over."""
    structured_outputs_config: Any = option(None, 'defaults for grammars, as in {"disable_any_whitespace": true}')
    logits_processors: Any = None
    """Classes with vLLM's interface for engine-wide processors, or their names as "module:Class"."""
    enable_prompt_embeds: bool = option(True, "accept embeddings as prompts")
    enable_mm_embeds: bool = option(True, "accept embeddings in place of images")
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, 'the most images in one prompt, as in {"image": 4}', check=dictionary
    )
    language_model_only: bool = option(False, "take no images and load no vision tower, as a limit of 0 does")
    mm_processor_kwargs: dict[str, Any] | None = option(None, "options of the image processor", check=dictionary)
    allowed_local_media_path: str = option("", "a folder that prompts may read images from")
    allowed_media_domains: list[str] | None = option(None, "hosts that images may be fetched from")
    pooler_config: PoolerConfig | dict[str, Any] | None = option(
        None, "overrides the checkpoint's pooling_type, use_activation or task"
    )
    override_pooler_config: PoolerConfig | dict[str, Any] | None = None
    """Deprecated alias of `pooler_config`."""

    # Accepted so that vLLM's scripts run. None of them can change a result here.
    task: str | None = option(
        None, choices=("auto", "generate", "embed", "embedding", "classify", "score", "reward", "pooling", "encode")
    )
    runner: str = option("auto", choices=("auto", "generate", "pooling"))
    convert: str = option("auto", choices=("auto", "none", "embed", "classify"))
    tokenizer_mode: str = option("auto", choices=("auto", "hf", "slow"))
    trust_remote_code: bool = False
    served_model_name: list[str] | str | None = None
    scheduling_policy: str = option("fcfs", choices=("fcfs", "priority"))
    enable_chunked_prefill: bool | None = None
    async_scheduling: bool | None = None
    swap_space: float = 0
    cpu_offload_gb: float = 0
    enable_sleep_mode: bool = False
    compilation_config: Any = option(None, short_flag="-cc")
    max_seq_len_to_capture: int | None = None
    disable_custom_all_reduce: bool = False
    disable_log_stats: bool = False
    io_processor_plugin: str | None = option(None, choices=("terratorch_segmentation", "prithvi_to_tiff"))
    enable_lora: bool = False
    max_loras: int = 1
    lora_dtype: str = "auto"
    fully_sharded_loras: bool = False
    max_lora_rank: int = 16

    # Refused by name unless left at their defaults.
    pipeline_parallel_size: int = option(1, check=_refuse_parallelism, short_flag="-pp")
    data_parallel_size: int = option(1, check=_refuse_parallelism, short_flag="-dp")

    @property
    def exact(self) -> bool:
        """Whether all arithmetic is in float32."""
        return self.dtype in ("float32", "float")

    @property
    def bits(self) -> int | None:
        """The integer width that weights are quantised to as they load, or None to keep them as stored."""
        return QUANTISED_BITS.get(self.quantization or "")

    @property
    def ranks_are_actors(self) -> bool:
        """Whether tensor-parallel ranks run as Ray actors. A model that is not split stays in the caller's process."""
        return self.distributed_executor_backend == "ray" and self.tensor_parallel_size > 1

    def __post_init__(self) -> None:
        model = os.fspath(self.model) if isinstance(self.model, os.PathLike) else self.model
        object.__setattr__(self, "model", checks.text("model", model))
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        check_options(self, EngineArgs)
        if self.language_model_only:
            object.__setattr__(self, "limit_mm_per_prompt", (self.limit_mm_per_prompt or {}) | {"image": 0})
        if self.distributed_executor_backend in ("uni", "external_launcher") and self.tensor_parallel_size != 1:
            problem = f"distributed_executor_backend={self.distributed_executor_backend!r} runs only one rank"
            raise checks.refusal(
                "tensor_parallel_size", problem, 'use "mp" or "ray", or leave tensor_parallel_size out'
            )


@takes_vllm_options
@dataclass(frozen=True, kw_only=True)
class AsyncEngineArgs(EngineArgs):
    """The options of `AsyncLLM`: those of `EngineArgs`, and request logging."""

    enable_log_requests: bool = False
    disable_log_requests: bool = True
    """Deprecated, and ignored: requests are logged only if `enable_log_requests` is set."""
