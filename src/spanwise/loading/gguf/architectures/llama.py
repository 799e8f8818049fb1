"""Llama, Mistral and Mixtral, and Phi-3 and InternLM2, which fuse some of the same matrices."""

from spanwise.loading.gguf.architectures.common import DECODER, FEED_FORWARD, decoder, experts, window
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

LLAMA = DECODER._replace(pairs_adjacent=True)
PHI3 = DECODER._replace(inner={**DECODER.inner, "self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"})
INTERNLM2 = Layout(
    {"model.tok_embeddings": "token_embd", "model.norm": "output_norm", "output": "output"},
    "model.layers",
    {
        **{"attention_norm": "attn_norm", "attention.wqkv": "attn_qkv", "attention.wo": "attn_output"},
        **{"ffn_norm": "ffn_norm", **FEED_FORWARD},
    },
    pairs_adjacent=True,
    grouped_qkv=True,
)


def read_llama(settings: Settings) -> tuple[Config, Layout]:
    """Also Mistral and Mixtral."""
    own = window(settings) | {"mlp_bias": settings.has("blk.0.ffn_up.bias")}
    stem = "Mistral" if own["sliding_window"] else "Llama"
    if settings.get("expert_count"):
        stem, own = "Mixtral", own | experts(settings)
    return decoder(settings, stem, stem.lower()) | own, LLAMA


def read_phi3(settings: Settings) -> tuple[Config, Layout]:
    return decoder(settings, "Phi3", "phi3") | window(settings), PHI3


def read_internlm2(settings: Settings) -> tuple[Config, Layout]:
    config = decoder(settings, "InternLM2", "internlm2")
    return config | {"bias": config["attention_bias"]}, INTERNLM2
