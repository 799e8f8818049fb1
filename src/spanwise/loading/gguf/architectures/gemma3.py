"""Gemma 3's text model."""

from spanwise.loading.gguf.architectures.common import DECODER, decoder, softcap, window
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

GEMMA3_27B_LAYERS = 62
GEMMA3 = DECODER._replace(
    inner={
        **DECODER.inner,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    norm_offset=1,
)


def read_gemma3(settings: Settings, causal: bool = True) -> tuple[Config, Layout]:
    config = decoder(settings, "Gemma3", "gemma3_text", theta=1e6, causal=causal) | window(settings) | softcap(settings)
    if isinstance(settings.get(name := "attention.sliding_window_pattern"), list):
        config["layer_types"] = [f"{'sliding' if own else 'full'}_attention" for own in settings.per_layer(name)]
    else:
        config["sliding_window_pattern"] = settings.size(name, 6)
    # The file does not hold the queries' scale. Only in the 27B model is it not that of a head's size.
    heads, is_largest = settings.heads, settings.layers == GEMMA3_27B_LAYERS
    config["query_pre_attn_scalar"] = config["hidden_size"] // heads.num_heads if is_largest else heads.head_dim
    return config | {"rope_local_base_freq": settings.number("rope.freq_base_swa", 10000)}, GEMMA3
