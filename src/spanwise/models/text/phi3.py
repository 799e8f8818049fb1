"""Phi-3, Phi-3.5-mini and Phi-4: a Llama with fused matrices, which may rotate only part of each head."""

from typing import Any

from spanwise.layers.rotary import TRAINED, scaling_of
from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, gate_and_up, renamed
from spanwise.models.text.llama import Llama, LlamaConfig

DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


class Phi3(Llama):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        scaling = {TRAINED: 4096} | scaling_of(config)
        if scaling["rope_type"] in ("su", "yarn"):  # what the first checkpoints called it
            scaling["rope_type"] = "longrope"
        llama = LlamaConfig(DEFAULTS | config | {"rope_scaling": scaling}, partial_rotary=True)
        llama.slide(config)
        return llama

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        queries, keys = llama.heads.num_heads * llama.heads.head_dim, llama.heads.num_kv_heads * llama.heads.head_dim
        rows = {"q": slice(queries), "k": slice(queries, queries + keys), "v": slice(queries + keys, None)}
        attention = {f"{name}_proj": Cut("qkv_proj", queries + 2 * keys, own) for name, own in rows.items()}
        return renamed(weights, {**attention, **gate_and_up("gate_up_proj", llama.inner_width)})
