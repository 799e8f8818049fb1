"""gpt-oss, whose converter takes the experts' gate and up projections apart."""

from spanwise.loading.gguf.architectures.common import DECODER, decoder, experts, window
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

GPT_OSS = DECODER._replace(
    inner={
        **DECODER.inner,
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
    }
)


def read_gpt_oss(settings: Settings) -> tuple[Config, Layout]:
    config = decoder(settings, "GptOss", "gpt_oss", theta=150000) | experts(settings) | window(settings)
    config["intermediate_size"] = settings.size("expert_feed_forward_length", config["intermediate_size"])
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    if scaling["rope_type"] == "yarn":  # older files do not say that it was trained without truncation
        scaling["truncate"] = bool(scaling["truncate"])
    return config | {"rope_scaling": scaling}, GPT_OSS
