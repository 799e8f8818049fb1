"""What is settled once a model is loaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    layers: int
    kv_heads: int
    head_dim: int
    max_positions: int


@dataclass(frozen=True)
class Capacity:
    max_model_len: int
    blocks: int
    block_size: int
    token_budget: int
    """Positions computed in one step."""
    max_sequences: int
    """Sequences served in one step."""
    prefix_caching: bool = True
