"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.layers.mlp import Experts, FeedForward, router
from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, unstacked
from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.models.text.moe import GATED
from spanwise.utils import checks
from spanwise.utils.config_fields import require

DEFAULTS = {
    **{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072},
    **{"sliding_window": 128, "rope_theta": 150000, "rms_norm_eps": 1e-5, "attention_bias": True},
}
YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
SWIGLU = {"swiglu_limit": 7, "swiglu_alpha": 1.702, "hidden_act": "silu"}


class GptOssConfig(LlamaConfig):
    sinks = "sinks"

    def __init__(self, config: dict[str, Any]) -> None:
        require(config, SWIGLU, "the kernels have only gpt-oss's own SwiGLU, with a limit of 7 and an alpha of 1.702")
        config = DEFAULTS | config
        if not (config.get("rope_parameters") or config.get("rope_scaling")):
            config["rope_parameters"] = YARN
        super().__init__(config)
        self.slide(config, lambda index: index % 2 == 0)
        self.num_experts = checks.size(config, "num_experts" if "num_experts" in config else "num_local_experts", 128)
        # As in Transformers, the first of these overrules OpenAI's own name for it.
        name = "num_experts_per_tok" if "num_experts_per_tok" in config else "experts_per_token"
        self.top_k = checks.integer(name, config.get(name, 4), 1, self.num_experts)

    def mlp(self, layer: Weights, index: int) -> FeedForward:
        block, count, width, inner = layer.under("mlp"), self.num_experts, self.width, self.inner_width
        experts = replace(block.under("experts"), use=self.top_k / count)
        if experts.has("down_proj_bias"):  # a GGUF file gives them one by one
            experts = unstacked(experts, count, _stacked_names(inner), is_transposed=True)
        gate, each = router(block, "router", width, count, bias=True), [experts.under(str(n)) for n in range(count)]
        return Experts(gate, each, GATED, width, inner, "clamped_gate", self.top_k, normalise=True, bias=True)


def _stacked_names(inner: int) -> dict[str, str | Cut]:
    """Where an expert's tensors lie in the stacks. The outputs of `gate_up_proj` alternate between gate and up."""
    names: dict[str, str | Cut] = {}
    for role, suffix in (("weight", ""), ("bias", "_bias")):
        names[f"gate_proj.{role}"] = Cut(f"gate_up_proj{suffix}", 2 * inner, slice(0, None, 2))
        names[f"up_proj.{role}"] = Cut(f"gate_up_proj{suffix}", 2 * inner, slice(1, None, 2))
        names[f"down_proj.{role}"] = f"down_proj{suffix}"
    return names


class GptOss(Llama):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> GptOssConfig:
        return GptOssConfig(config)

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        if weights.has("block.0.attn.qkv.weight"):
            raise CheckpointError(
                "These weights of gpt-oss are in OpenAI's own layout, as in its original/ folder: use those in "
                "the folder above it, which are in Transformers' layout."
            )
        return weights
