"""GLM-4's text model."""

from spanwise.loading.gguf.architectures.common import common
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

CHATGLM = Layout(
    {
        "transformer.embedding.word_embeddings": "token_embd",
        "transformer.encoder.final_layernorm": "output_norm",
        "transformer.output_layer": "output",
    },
    "transformer.encoder.layers",
    {
        **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
        **{"self_attention.query_key_value": "attn_qkv", "self_attention.dense": "attn_output"},
        **{"mlp.dense_h_to_4h": "ffn_up", "mlp.dense_4h_to_h": "ffn_down"},
    },
)


def read_chatglm(settings: Settings) -> tuple[Config, Layout]:
    settings.choice("attention.causal", True, [True])
    settings.choice("rope.dimension_count", settings.heads.head_dim // 2, [settings.heads.head_dim // 2])
    shared = common(settings)
    config = {
        "architectures": ["ChatGLMModel"],
        "model_type": "chatglm",
        "padded_vocab_size": shared["vocab_size"],
        "hidden_size": shared["hidden_size"],
        "num_layers": shared["num_hidden_layers"],
        "seq_length": shared["max_position_embeddings"],
        "ffn_hidden_size": settings.size("feed_forward_length"),
        "num_attention_heads": settings.heads.num_heads,
        "multi_query_attention": True,
        "multi_query_group_num": settings.heads.num_kv_heads,
        "kv_channels": settings.heads.head_dim,
        "layernorm_epsilon": settings.number("attention.layer_norm_rms_epsilon"),
        "add_qkv_bias": settings.has("blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
        "rope_ratio": settings.number("rope.freq_base", 10000) / 10000,
    }
    return config, CHATGLM
