"""Qwen2, Qwen3 and Qwen3-MoE, and Qwen3-VL's text models."""

from spanwise.loading.gguf.architectures.common import DECODER, decoder, experts
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

FOR_IMAGES = (
    *("rope.dimension_sections", "n_deepstack_layers"),
    *("mrope_sections", "rope.mrope_", "image_token_id", "vision_"),  # Ollama's
)
"""Settings that matter only for images. In a text, M-RoPE's three positions are equal."""


def read_qwen2(settings: Settings) -> tuple[Config, Layout]:
    return decoder(settings, "Qwen2", "qwen2"), DECODER


def read_qwen3(settings: Settings) -> tuple[Config, Layout]:
    return decoder(settings, "Qwen3", "qwen3"), DECODER


def read_qwen3_moe(settings: Settings) -> tuple[Config, Layout]:
    return decoder(settings, "Qwen3Moe", "qwen3_moe") | qwen_experts(settings), DECODER


def read_qwen3_vl(settings: Settings) -> tuple[Config, Layout]:
    settings.ignore(*FOR_IMAGES)
    return read_qwen3(settings)


def read_qwen3_vl_moe(settings: Settings) -> tuple[Config, Layout]:
    settings.ignore(*FOR_IMAGES)
    return read_qwen3_moe(settings)


def qwen_experts(settings: Settings) -> Config:
    return experts(settings) | {
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": bool(settings.get("expert_weights_norm", settings.get("norm_top_k_prob", True))),
    }
