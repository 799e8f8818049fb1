"""Mistral, which is a Llama with a sliding window, and Mixtral, which adds experts."""

from typing import Any

from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.models.text.moe import MoeConfig
from spanwise.utils.config_fields import require

MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
MIXTRAL_DEFAULTS = {
    **{"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    **{"num_local_experts": 8, "num_experts_per_tok": 2},
}


class Mistral(Llama):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        require(config, {"llama_4_scaling": None}, "use a checkpoint without it")
        llama = LlamaConfig(config := MISTRAL_DEFAULTS | config)
        llama.slide(config)
        return llama


class Mixtral(Mistral):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        llama = super().settings(config := MIXTRAL_DEFAULTS | config)
        llama.moe = MoeConfig(config, range(llama.shape.num_layers), llama.inner_width, normalise=True)
        return llama
