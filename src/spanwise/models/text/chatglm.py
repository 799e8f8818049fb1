"""GLM-4, GLM-4V and CogAgent. The decoder is a Llama once its tensors are renamed, split and reordered."""

import functools
from typing import Any

import numpy as np

from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, gate_and_up, renamed
from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.models.vision.eva import Eva, EvaConfig, StretchedImage
from spanwise.utils import checks
from spanwise.utils.config_fields import require

REQUIRED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
}
RENAMED = {
    "model.embed_tokens": "embedding.word_embeddings",
    "lm_head": "output_layer",
    "model.norm": "encoder.final_layernorm",
    "model.layers": "encoder.layers",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}


class ChatGlm(Llama):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        if config.get("vision_config"):
            self.images = StretchedImage(config)
            self.add_tower(config, weights.under("transformer.vision"), functools.partial(Eva, config), "vision")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        require(config, REQUIRED, "use a GLM-4 checkpoint")
        if config.get("vision_config"):
            EvaConfig(config)  # checks it
        size = functools.partial(checks.size, config)
        heads, dim = size("num_attention_heads"), size("kv_channels")
        if dim % 4:
            raise checks.invalid("kv_channels", "a multiple of 4", dim)
        llama = LlamaConfig(
            {
                "vocab_size": size("padded_vocab_size"),
                "hidden_size": size("hidden_size"),
                "intermediate_size": size("ffn_hidden_size"),
                "num_hidden_layers": size("num_layers"),
                "num_attention_heads": heads,
                "num_key_value_heads": size("multi_query_group_num") if config.get("multi_query_attention") else heads,
                "head_dim": dim,
                "max_position_embeddings": size("seq_length"),
                "rms_norm_eps": config.get("layernorm_epsilon", 1e-5),
                "attention_bias": config.get("add_qkv_bias"),
                "rope_theta": 10000 * config.get("rope_ratio", 1),
                "partial_rotary_factor": 0.5,
            },
            partial_rotary=True,
        )
        llama.output_bias = False
        return llama

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        """Also reorders each head's queries and keys alike, which changes no score.

        GLM's RoPE is GPT-J style, which pairs neighbouring dimensions, and the kernels have only NeoX style.
        """
        heads = llama.heads
        rotated, unrotated = np.arange(heads.head_dim).reshape(2, -1)
        order = np.concatenate(
            [rotated[::2], rotated[1::2], unrotated] if config.get("original_rope", True) else [rotated, unrotated]
        )
        total = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
        queries, keys, values = np.split(
            np.arange(total).reshape(-1, heads.head_dim), [heads.num_heads, -heads.num_kv_heads]
        )
        cuts = {
            f"self_attn.{name}_proj": Cut("self_attention.query_key_value", total, rows.flatten())
            for name, rows in {"q": queries[:, order], "k": keys[:, order], "v": values}.items()
        }
        names = {**RENAMED, **cuts, **gate_and_up("dense_h_to_4h", llama.inner_width)}
        return renamed(weights.under("transformer"), names)
