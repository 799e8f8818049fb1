"""LFM2 and LFM2.5."""

from spanwise.loading.gguf.architectures.common import DECODER, FEED_FORWARD, decoder
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

LFM2 = Layout(
    {**DECODER.outer, "model.embedding_norm": "token_embd_norm"},
    "model.layers",
    {
        **{"operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output"},
        **{"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"},
        **{"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm"},
        **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
        **FEED_FORWARD,
    },
)


def read_lfm2(settings: Settings) -> tuple[Config, Layout]:
    config = decoder(settings, "Lfm2", "lfm2")
    kinds = ["full_attention" if count else "conv" for count in settings.per_layer("attention.head_count_kv")]
    own = {
        "layer_types": kinds,
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "conv_bias": settings.has(*(f"blk.{at}.shortconv.conv.bias" for at in range(len(kinds)))),
    }
    return config | own, LFM2
