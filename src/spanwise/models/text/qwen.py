"""Qwen2 and 2.5 (biases on queries, keys and values), Qwen3 (norms on each head) and Qwen3-MoE."""

from typing import Any

from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.models.text.moe import MoeConfig, sparse_layers
from spanwise.utils import checks
from spanwise.utils.config_fields import require

# Transformers' defaults.
QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
QWEN3_MOE = {"num_key_value_heads": 4, "head_dim": None, "num_local_experts": 128, "num_experts_per_tok": 8}


class Qwen2(Llama):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        llama = _qwen_config(config | {"attention_bias": True})
        llama.output_bias = False
        return llama


class Qwen3(Llama):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        llama = _qwen_config({"head_dim": 128} | config)
        llama.head_norms = True
        return llama


class Qwen3Moe(Qwen3):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        llama = super().settings(config := QWEN3_MOE | config | {"max_window_layers": 0})  # all slide, or none
        sparse, inner = sparse_layers(config, len(llama.windows)), checks.size(config, "moe_intermediate_size", 768)
        llama.moe = MoeConfig(config, sparse, inner, bool(config.get("norm_topk_prob")))
        return llama


def _qwen_config(config: dict[str, Any]) -> LlamaConfig:
    remedy = 'pass hf_overrides={"dual_chunk_attention_config": None}, and keep within its original context'
    require(config, {"dual_chunk_attention_config": None}, remedy)
    llama = LlamaConfig(config := QWEN | config)
    if config.get("use_sliding_window"):
        first = checks.integer("max_window_layers", config["max_window_layers"], 0)
        llama.slide(config, lambda index: index >= first)
    return llama
