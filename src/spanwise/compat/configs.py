"""The parts of vLLM's config objects that scripts read or pass."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from spanwise.config import Capacity, ModelShape
from spanwise.core.errors import unsupported
from spanwise.loading.model_config import PARTS
from spanwise.structured_outputs import BACKENDS
from spanwise.utils import checks
from spanwise.utils.config_fields import text_config
from spanwise.utils.lazy_imports import torch

if TYPE_CHECKING:
    from spanwise.options import EngineArgs


@dataclass(kw_only=True)
class StructuredOutputsConfig:
    """Defaults for every request's `structured_outputs`."""

    backend: str = "auto"
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    reasoning_parser: str = ""
    reasoning_parser_plugin: str = ""
    enable_in_reasoning: bool = False

    def __post_init__(self) -> None:
        checks.choice("structured_outputs_config's backend", self.backend, BACKENDS)
        checks.choice("disable_any_whitespace", self.disable_any_whitespace, (True, False))
        self.disable_any_whitespace |= self.backend == "outlines"  # which writes JSON on one line
        for name in ("reasoning_parser", "reasoning_parser_plugin", "enable_in_reasoning"):
            if getattr(self, name):
                remedy = "leave it out, as a chat's grammar starts after its reasoning. For other prompts, set `after`"
                raise unsupported(f"structured_outputs_config's {name}", remedy)


class ModelConfig:
    """Describes the loaded model. Any engine option is an attribute too."""

    def __init__(self, args: "EngineArgs", config: dict[str, Any], shape: ModelShape, max_model_len: int) -> None:
        self._args, self._config, self._shape, self.max_model_len = args, config, shape, max_model_len
        self.architectures: list[str] = config.get("architectures") or []
        self.tokenizer, name = args.tokenizer or args.model, args.served_model_name or args.model
        self.served_model_name = name if isinstance(name, str) else name[0]
        self.hidden_size = self.embedding_size = shape.hidden_size

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._args, name):
            raise AttributeError(f"model_config has no {name} in Spanwise.")
        return getattr(self._args, name)

    @property
    def hf_config(self) -> SimpleNamespace:
        return _as_attributes(self._config)

    @property
    def hf_text_config(self) -> SimpleNamespace:
        return _as_attributes(text_config(self._config))

    @property
    def dtype(self) -> "torch.dtype":
        """The `dtype` option, or the checkpoint's if that is "auto"."""
        config = text_config(self._config) | self._config
        saved = config.get("dtype") or config.get("torch_dtype") or "float32"
        dtype: torch.dtype = getattr(torch, saved if self._args.dtype == "auto" else self._args.dtype)
        return dtype

    def get_vocab_size(self) -> int:
        return self._shape.vocab_size

    def get_hidden_size(self) -> int:
        return self._shape.hidden_size


class VllmConfig:
    """A snapshot of the engine's settings, under vLLM's names. Changing it does not change the engine."""

    def __init__(self, args: "EngineArgs", config: dict[str, Any], shape: ModelShape, capacity: Capacity) -> None:
        self.model_config = ModelConfig(args, config, shape, capacity.max_model_len)
        self.cache_config = SimpleNamespace(
            block_size=capacity.block_size,
            num_gpu_blocks=capacity.blocks,
            enable_prefix_caching=capacity.prefix_caching,
            gpu_memory_utilization=args.gpu_memory_utilization,
        )
        self.scheduler_config = SimpleNamespace(
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            enable_chunked_prefill=shape.causal,
        )
        ranks = args.tensor_parallel_size
        self.parallel_config = SimpleNamespace(
            tensor_parallel_size=ranks, world_size=ranks, pipeline_parallel_size=1, data_parallel_size=1
        )


class _HfConfig(SimpleNamespace):
    def to_dict(self) -> dict[str, Any]:
        return {name: own.to_dict() if isinstance(own, _HfConfig) else own for name, own in vars(self).items()}


def _as_attributes(config: dict[str, Any]) -> SimpleNamespace:
    """Gives config.json the form of a Transformers config: sub-configs nest, and `id2label` has integer keys."""
    parts = {name: _as_attributes(own) for name, own in config.items() if name in PARTS and own}
    labels = (
        {"id2label": {int(id): label for id, label in config["id2label"].items()}} if config.get("id2label") else {}
    )
    return _HfConfig(**config | parts | labels)
