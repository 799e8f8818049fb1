"""Qwen2, Qwen3 and Qwen3-MoE."""

from spanwise.loading.gguf.architectures.common import DECODER, decoder, experts
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings


def read_qwen2(settings: Settings) -> tuple[Config, Layout]:
    return decoder(settings, "Qwen2", "qwen2"), DECODER


def read_qwen3(settings: Settings) -> tuple[Config, Layout]:
    return decoder(settings, "Qwen3", "qwen3"), DECODER


def read_qwen3_moe(settings: Settings) -> tuple[Config, Layout]:
    own = {
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": bool(settings.get("expert_weights_norm", True)),
    }
    return decoder(settings, "Qwen3Moe", "qwen3_moe") | experts(settings) | own, DECODER
