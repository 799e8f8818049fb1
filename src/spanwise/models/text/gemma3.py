"""Gemma 3's text model: norms on both sides of each branch, and local layers that have their own rotation."""

from dataclasses import replace
from typing import Any

from spanwise.config import require, section, text_config
from spanwise.kernels.buffer import Buffer
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import activation_of
from spanwise.layers.rotary import RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.renaming import renamed
from spanwise.models.text.llama import Llama, LlamaConfig, LlamaLayer
from spanwise.utils import checks
from spanwise.utils.logs import logger

GEMMA3 = {
    **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072},
    **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 4096, "tie_word_embeddings": True},
}


class Gemma3Layer(LlamaLayer):
    def __init__(self, config: LlamaConfig, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        self.before_mlp = config.norm(weights, "pre_feedforward_layernorm")
        self.after_mlp = config.norm(weights, "post_feedforward_layernorm")

    def __call__(self, x: Buffer, angles: Buffer, context: ForwardContext) -> Buffer:
        x = self.after_attention(self.attention(self.input_norm(x), angles, context.kv(self.index)), residual=x)
        return self.after_mlp(self.mlp(self.before_mlp(x)), residual=x)


class Gemma3(Llama):
    bodies = ("model", "", "language_model.model", "model.language_model", "language_model")
    layer = Gemma3Layer

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        text = GEMMA3 | text_config(config)
        require(text, {"final_logit_softcapping": 0, "attn_logit_softcapping": 0}, 'pass model_impl="transformers"')
        by_type = section(text, "rope_parameters")
        llama = LlamaConfig(text | {"rope_parameters": by_type.get("full_attention"), "hidden_act": "silu"})
        period = checks.size(text, "sliding_window_pattern", 6)
        llama.slide(text, lambda index: (index + 1) % period != 0)
        local = {"rope_theta": text["rope_local_base_freq"], "rope_parameters": by_type.get("sliding_attention")}
        near = RotaryConfig.read(text | local | {"rope_scaling": None}, llama.heads.head_dim)
        llama.rotaries = [near if window else far for window, far in zip(llama.windows, llama.rotaries, strict=True)]
        llama.activation = activation_of(text, "hidden_activation", "gelu_pytorch_tanh")
        llama.heads = replace(llama.heads, scale=checks.size(text, "query_pre_attn_scalar", 256) ** -0.5)
        llama.head_norms, llama.norm_offset, llama.embedding_scale = True, 1, llama.width**0.5
        # Its max_position_embeddings already counts the scaling.
        llama.max_positions, llama.kv_dtype = checks.size(text, "max_position_embeddings"), "bfloat16"
        return llama

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        if config.get("vision_config"):
            logger.info("Only Gemma 3's text model is loaded: images are not taken.")
            weights.registry.unused += ["vision_tower", "multi_modal_projector"]
        is_nested = weights.has("language_model.lm_head.weight")
        return renamed(weights, {"lm_head": "language_model.lm_head"}) if is_nested else weights
