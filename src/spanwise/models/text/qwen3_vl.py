"""Qwen3-VL, dense and MoE: Qwen3 with M-RoPE and a tower, whose deepstack features join its first layers' outputs."""

from typing import Any, ClassVar

from spanwise.kernels.buffer import Buffer
from spanwise.layers.context import ForwardContext
from spanwise.layers.weights import Weights
from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.models.text.moe import MoeConfig, sparse_layers
from spanwise.models.vision.qwen_vl import QwenVisionConfig, add_qwen_tower
from spanwise.utils import checks
from spanwise.utils.config_fields import require, text_config

DEFAULTS = {
    **{"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128000},
    "rope_theta": 500000,
}
MOE_DEFAULTS = DEFAULTS | {
    **{"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "num_attention_heads": 16},
    **{"num_key_value_heads": 16, "head_dim": None, "num_local_experts": 60, "num_experts_per_tok": 4},
    "moe_intermediate_size": 1408,
}


class Qwen3VlConfig(LlamaConfig):
    head_norms, mrope_section = True, (24, 20, 20)
    vision: QwenVisionConfig | None = None


class Qwen3Vl(Llama):
    bodies = ("model.language_model", "language_model", "model", "")
    defaults: ClassVar[dict[str, Any]] = DEFAULTS
    config: Qwen3VlConfig

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        self._kernels = weights.kernels
        if self.config.vision:
            add_qwen_tower(self, config, weights, self.config.vision)

    @classmethod
    def settings(cls, config: dict[str, Any]) -> Qwen3VlConfig:
        text = cls.defaults | text_config(config)
        require(text, {"use_sliding_window": False}, "use a checkpoint without it")
        settings = Qwen3VlConfig(text)
        settings.moe = cls.experts(text, len(settings.windows))
        if config.get("vision_config"):
            settings.vision, settings.position_axes = QwenVisionConfig(config, settings.width, has_deepstack=True), 3
        return settings

    @classmethod
    def experts(cls, config: dict[str, Any], layers: int) -> MoeConfig | None:
        return None

    def forward(self, context: ForwardContext) -> Buffer:
        """As in Transformers, a layer's output is tapped before its deepstack features are added."""
        if self.extra_inputs is None:
            return super().forward(context)
        rows, angles, width = context.embeddings, self.angles(context), self.config.width
        parts = (self._kernels.take_columns(rows, start, start + width) for start in range(0, rows.width, width))
        x = context.tap("residual", 0, next(parts))
        for index, (layer, rotary) in enumerate(self.layers, 1):
            x = layer(x, angles[rotary], context)
            x = context.tap("residual", index, x) if index < len(self.layers) else x
            if (features := next(parts, None)) is not None:
                x = self._kernels.elementwise(x, plus=features)
        return self.norm(context.before_norm(x))


class Qwen3VlMoe(Qwen3Vl):
    defaults = MOE_DEFAULTS

    @classmethod
    def experts(cls, config: dict[str, Any], layers: int) -> MoeConfig:
        require(config, {"norm_topk_prob": True}, "use a checkpoint without it")
        inner = checks.size(config, "moe_intermediate_size")
        return MoeConfig(config, sparse_layers(config, layers), inner, normalise=True, may_be_transposed=True)
