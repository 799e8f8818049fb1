"""InternLM, which is a Llama with attention biases, and InternLM2, which renames and fuses its tensors."""

from typing import Any

import numpy as np

from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, renamed
from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.utils import checks
from spanwise.utils.config_fields import section

RENAMED = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


class InternLm(Llama):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        if rotary := section(config, "rotary"):
            config = config | {"rope_theta": rotary.get("base")}
            is_dynamic = checks.choice("rotary's type", rotary.get("type", "origin"), ("origin", "dynamic")) != "origin"
            if is_dynamic and not config.get("rope_scaling"):
                config["rope_scaling"] = {"type": "dynamic", "factor": rotary.get("scaling_factor", 1)}
        return LlamaConfig(config | {"attention_bias": config.get("bias", True)})


class InternLm2(InternLm):
    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        heads = llama.heads
        total = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
        # Each KV head's rows lie together: its queries, its key and its value.
        groups = np.arange(total).reshape(heads.num_kv_heads, -1, heads.head_dim)
        rows = {"q": groups[:, :-2], "k": groups[:, -2], "v": groups[:, -1]}
        cuts = {f"self_attn.{name}_proj": Cut("attention.wqkv", total, own.flatten()) for name, own in rows.items()}
        return renamed(weights, {**RENAMED, **cuts})
