"""The sizes that are fixed once a model is loaded: its shape, its KV cache and its steps."""

import math
from dataclasses import dataclass

from spanwise.cache.layout import CacheLayout
from spanwise.cache.specs import KeysAndValues, LayerSpec, Shared
from spanwise.pooling_params import PoolerConfig as PoolerConfig  # vLLM's import path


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
