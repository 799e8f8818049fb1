"""What is settled once a model is loaded, and how its config.json is read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spanwise.cache.layout import CacheLayout
from spanwise.cache.specs import KeysAndValues, LayerSpec, Shared
from spanwise.core.errors import unsupported
from spanwise.pooling_params import PoolerConfig as PoolerConfig  # vLLM's import path
from spanwise.utils import checks


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    layer_specs: tuple[LayerSpec, ...]
    """The state that each layer keeps."""
    max_positions: int
    causal: bool = True
    """If not, a prompt is computed in one step, and nothing of it is cached."""
    default_positions: int | None = None
    """The default `max_model_len`, if it is less than `max_positions`."""
    num_heads: int = 0
    """The query heads, or 0 if the model cannot be split across tensor-parallel ranks."""
    kv_dtype: str = "float16"
    """The KV cache's default dtype: bfloat16 if keys may outgrow float16, or if the kernels are faster on it."""
    position_axes: int = 1
    """3 for M-RoPE, whose forward pass gets "heights" and "widths" beside "positions"."""
    max_bidirectional_rows: int = 0
    """The length of the longest bidirectional span that the model may be given."""
    unsplit_heads: int = 0
    """The query heads of a decoder that cannot be split across ranks."""

    @property
    def num_layers(self) -> int:
        return len(self.layer_specs)

    @property
    def attention_specs(self) -> list[KeysAndValues]:
        """The keys and values that each attention layer reads."""
        specs = (self.layer_specs[spec.layer] if isinstance(spec, Shared) else spec for spec in self.layer_specs)
        return [spec for spec in specs if isinstance(spec, KeysAndValues)]


@dataclass(frozen=True)
class Capacity:
    """The sizes of the KV cache and of a step."""

    max_model_len: int
    blocks: int
    layout: CacheLayout
    max_num_batched_tokens: int
    max_num_seqs: int
    prefix_caching: bool = True
    attention_break_even: float = math.inf
    """The context length at which a row's attention costs as much as its matrix multiplications."""
    max_bidirectional_rows: int = 0

    @property
    def block_size(self) -> int:
        return self.layout.block_size

    @property
    def max_tokens(self) -> int:
        """The length of the longest sequence that the blocks could hold."""
        return self.layout.tokens_in(self.blocks, max(self.max_num_batched_tokens, self.max_bidirectional_rows))

    @property
    def max_rows(self) -> int:
        """The most rows in one step. Neither an encoder's prompt nor a bidirectional span is cut to fit the budget."""
        if not self.blocks:
            return max(self.max_num_batched_tokens, self.max_model_len)
        return self.max_num_batched_tokens + max(0, self.max_bidirectional_rows - 1)  # it may begin in the last row


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """An object within a model's config, or an empty one."""
    if not isinstance(content := config.get(name) or {}, dict):
        raise checks.invalid(name, "an object", content)
    return content


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's text config, with the outer fields that it obeys. A text model's own config."""
    outer = {name: config[name] for name in ("tie_word_embeddings", "max_model_len") if name in config}
    return (section(config, "text_config") or config) | outer


def layer_types(config: dict[str, Any], count: int, kind: str, otherwise: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of this `kind`, and not full attention: by `layer_types`, if the config has them."""
    if not (types := config.get("layer_types")):
        return [otherwise(index) for index in range(count)]
    if not isinstance(types, list) or len(types) < count:
        raise checks.invalid("layer_types", f"a list of {count} names", types)
    return [checks.choice("layer_types", own, ("full_attention", kind)) == kind for own in types[:count]]


def require(config: dict[str, Any], settled: dict[str, Any], remedy: str) -> None:
    """Refuses a config that gives one of these fields another value."""
    for name, value in settled.items():
        if config.get(name) not in (None, value):
            raise unsupported(f"{name}={config[name]}", remedy)
