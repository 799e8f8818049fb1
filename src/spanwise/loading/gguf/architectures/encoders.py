"""ModernBERT, Nomic BERT and EmbeddingGemma."""

from spanwise.loading.gguf.architectures.bert import BERT
from spanwise.loading.gguf.architectures.common import classifier_labels, common, rope_scaling
from spanwise.loading.gguf.architectures.gemma3 import read_gemma3
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings
from spanwise.utils.logs import logger

MODERN_BERT = Layout(
    {
        **{"embeddings.tok_embeddings": "token_embd", "embeddings.norm": "token_embd_norm"},
        **{"final_norm": "output_norm", "head.dense": "cls", "head.norm": "cls.norm", "classifier": "cls.output"},
    },
    "layers",
    {
        **{"attn_norm": "attn_norm", "attn.Wqkv": "attn_qkv", "attn.Wo": "attn_output"},
        **{"mlp_norm": "ffn_norm", "mlp.Wi": "ffn_up", "mlp.Wo": "ffn_down"},
    },
)
CLASSIFIER_POOLINGS = {1: "mean", 2: "cls"}
NOMIC_BERT = Layout(
    {**BERT.outer, "emb_ln": "token_embd_norm"},
    "encoder.layers",
    {
        **{"attn.Wqkv": "attn_qkv", "attn.out_proj": "attn_output", "norm1": "attn_output_norm"},
        **{"mlp.fc11": "ffn_up", "mlp.fc12": "ffn_gate", "mlp.fc2": "ffn_down", "norm2": "layer_output_norm"},
    },
)
DENSE = ("dense_2", "dense_3")


def _encoder(settings: Settings) -> Config:
    settings.choice("attention.causal", False, [False])
    return common(settings) | {"intermediate_size": settings.size("feed_forward_length")}


def read_modern_bert(settings: Settings) -> tuple[Config, Layout]:
    settings.choice("rope.scaling.type", "none", ["none"])
    labels, epsilon = classifier_labels(settings), settings.get("attention.layer_norm_epsilon")
    own = {
        "architectures": ["ModernBert" + ("ForSequenceClassification" if labels else "Model")],
        "model_type": "modernbert",
        # The converter puts `norm_eps`, which is the one that counts, under this key.
        "norm_eps": settings.number("attention.layer_norm_rms_epsilon", epsilon),
        "hidden_activation": settings.get("hidden_activation", "gelu"),
        "local_attention": settings.size("attention.sliding_window", most=1 << 30),
        "global_attn_every_n_layers": settings.size("attention.sliding_window_pattern", 3),
        "global_rope_theta": settings.number("rope.freq_base", 160_000),
        "local_rope_theta": settings.number("rope.freq_base_swa", 10_000),
        "attention_bias": settings.has("blk.0.attn_qkv.bias"),
        "mlp_bias": settings.has("blk.0.ffn_up.bias"),
        "norm_bias": settings.has("output_norm.bias"),
        "classifier_bias": settings.has("cls.bias"),
        "classifier_pooling": CLASSIFIER_POOLINGS[settings.choice("classifier.pooling_type", 1, CLASSIFIER_POOLINGS)],
        "classifier_activation": settings.get("classifier.activation", "gelu"),
    }
    return _encoder(settings) | own | labels, MODERN_BERT


def read_nomic_bert(settings: Settings) -> tuple[Config, Layout]:
    own = {
        "architectures": ["NomicBertModel"],
        "model_type": "nomic_bert",
        "head_dim": settings.heads.head_dim,
        "layer_norm_eps": settings.number("attention.layer_norm_epsilon"),
        "type_vocab_size": settings.rows("token_types.weight"),
        "rope_theta": settings.number("rope.freq_base", 1000),
        "rope_scaling": rope_scaling(settings),
    }
    settings.get("classifier.output_labels")  # the converter may write them for a model with no classifier
    return _encoder(settings) | own, NOMIC_BERT


def read_gemma_embedding(settings: Settings) -> tuple[Config, Layout]:
    config, layout = read_gemma3(settings, causal=False)
    dense = {
        name: (settings.size(f"{name}_feat_in"), settings.size(f"{name}_feat_out"))
        for name in DENSE
        if settings.has(f"{name}.weight")
    }
    if not dense:
        logger.warning(
            "This GGUF file has no Dense layers, so its embeddings are not those of a checkpoint that has, as "
            "EmbeddingGemma does. Convert that with --sentence-transformers-dense-modules."
        )
    own = {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}
    outer = {**layout.outer, **{name: name for name in dense}}
    return config | own, layout._replace(outer=outer, dense=dense, unused=DENSE)
