"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT."""

from spanwise.core.errors import InvalidInputError
from spanwise.loading.gguf.architectures.common import classifier_labels, common
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

BERT = Layout(
    {
        **{"embeddings.word_embeddings": "token_embd", "embeddings.position_embeddings": "position_embd"},
        **{"embeddings.token_type_embeddings": "token_types", "embeddings.LayerNorm": "token_embd_norm"},
        **{"pooler.dense": "cls", "classifier": "cls.output"},
    },
    "encoder.layer",
    {
        **{"attention.self.query": "attn_q", "attention.self.key": "attn_k", "attention.self.value": "attn_v"},
        **{"attention.output.dense": "attn_output", "attention.output.LayerNorm": "attn_output_norm"},
        **{"intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "layer_output_norm"},
    },
)
DISTILBERT = Layout(
    {**BERT.outer, "pre_classifier": "cls"},
    "transformer.layer",
    {
        **{"attention.q_lin": "attn_q", "attention.k_lin": "attn_k", "attention.v_lin": "attn_v"},
        **{"attention.out_lin": "attn_output", "sa_layer_norm": "attn_output_norm"},
        **{"ffn.lin1": "ffn_up", "ffn.lin2": "ffn_down", "output_layer_norm": "layer_output_norm"},
    },
)


def read_bert(settings: Settings) -> tuple[Config, Layout]:
    """Also RoBERTa and XLM-RoBERTa, whose unused positions were cut off, and DistilBERT, which has no token types."""
    settings.choice("attention.causal", False, [False])
    labels, has_types = classifier_labels(settings), settings.has("token_types.weight")
    if bool(labels) != settings.has("cls.weight"):
        raise InvalidInputError(
            "the classifier has only one of its two matrices, as the converter drops BERT's pooler: "
            "use the checkpoint that it was converted from."
        )
    stem = "Bert" if has_types else "DistilBert"
    own = {
        "architectures": [stem + ("ForSequenceClassification" if labels else "Model")],
        "model_type": stem.lower(),
        "intermediate_size": settings.size("feed_forward_length"),
        "layer_norm_eps": settings.number("attention.layer_norm_epsilon"),
        "type_vocab_size": settings.rows("token_types.weight") if has_types else 0,
    }
    return common(settings) | own | labels, BERT if has_types else DISTILBERT
