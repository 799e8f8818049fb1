"""GPT-2."""

from spanwise.loading.gguf.architectures.common import common
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

GPT2 = Layout(
    {
        **{"transformer.wte": "token_embd", "transformer.wpe": "position_embd"},
        **{"transformer.ln_f": "output_norm", "lm_head": "output"},
    },
    "transformer.h",
    {
        **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
        **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    },
    transposed=True,
)


def read_gpt2(settings: Settings) -> tuple[Config, Layout]:
    settings.choice("attention.causal", True, [True])
    own = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_inner": settings.size("feed_forward_length"),
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
        "tie_word_embeddings": not settings.has("output.weight"),
    }
    return common(settings) | own, GPT2
