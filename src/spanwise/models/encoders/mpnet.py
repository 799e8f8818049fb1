"""MPNet: RoBERTa with a relative position bias on the attention scores, which all layers share."""

from typing import Any

import numpy as np

from spanwise.config import ModelShape
from spanwise.kernels.dtypes import Array
from spanwise.layers.weights import Weights
from spanwise.models.encoders.bert import Names, Roberta
from spanwise.utils.config_fields import require

BUCKETS = 32


class MpNet(Roberta):
    bodies = ("mpnet", "")
    names = Names(projections=("attn.q", "attn.k", "attn.v", "attn.o"), attention_norm="attention.LayerNorm")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        require(config, {"relative_attention_num_buckets": BUCKETS}, f"use a checkpoint with {BUCKETS}")
        # Transformers starts its positions after the id 1, whatever the padding id is.
        return super().settings(config | {"pad_token_id": 1, "type_vocab_size": 0})

    def add_positions(self, config: dict[str, Any], body: Weights, shape: ModelShape) -> None:
        super().add_positions(config, body, shape)
        name, heads = "encoder.relative_attention_bias.weight", config["num_attention_heads"]
        offsets = np.arange(-shape.max_positions, shape.max_positions + 1)
        self.position_bias = body.derived_buffer(lambda: body.floats(name, BUCKETS, heads)[_buckets(offsets)].T)


def _buckets(offsets: Array) -> Array:
    """The bucket of each offset, a key's position minus its query's. Later keys have the second half of the buckets.

    A distance below 8 has a bucket to itself. From there on, each bucket starts a factor of √2 further than the last.
    """
    distances, half = np.abs(offsets), BUCKETS // 2
    far = 8 + np.log2(np.maximum(distances, 8) ** 2 / 8**2).astype(int)
    buckets: Array = np.where(distances < 8, distances, np.minimum(far, half - 1)) + half * (offsets > 0)
    return buckets
