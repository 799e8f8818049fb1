"""What is settled once a model is loaded, and how its config is read."""

import math
from dataclasses import dataclass
from typing import Any

from spanwise.core.errors import unsupported
from spanwise.pooling_params import PoolerConfig as PoolerConfig  # vLLM's import path
from spanwise.utils import checks


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    layers: int
    kv_heads: int
    head_dim: int
    max_positions: int
    causal: bool = True
    """If not, a prompt is computed at once, and nothing of it is cached."""
    default_positions: int | None = None
    """The context to set up for unless asked otherwise, if less than the most."""
    query_heads: int = 0
    """0 if the model cannot be split across ranks."""
    wide_cache: bool = False
    """Whether its keys and values are kept in bfloat16: they may outgrow float16, or the kernels are faster so."""


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    blocks: int
    block_size: int
    max_num_batched_tokens: int
    """Positions computed in one step."""
    max_num_seqs: int
    """Sequences served in one step."""
    prefix_caching: bool = True
    attention_break_even: float = math.inf
    """The context length at which a row's attention costs as much as its matrix multiplications."""

    @property
    def max_rows(self) -> int:
        """In one step. Without blocks, a prompt is not cut, even to fit the budget."""
        return self.max_num_batched_tokens if self.blocks else max(self.max_num_batched_tokens, self.max_model_len)


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """An object within a model's config, or an empty one."""
    if not isinstance(content := config.get(name) or {}, dict):
        raise checks.invalid(name, "an object", content)
    return content


def require(config: dict[str, Any], settled: dict[str, Any], remedy: str) -> None:
    """Refuses a config that gives one of these fields another value."""
    for name, value in settled.items():
        if config.get(name) not in (None, value):
            raise unsupported(f"{name}={config[name]}", remedy)
