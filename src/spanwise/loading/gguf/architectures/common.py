"""The settings and the names that most architectures share."""

import math

from spanwise.layers.rotary import TRAINED
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings
from spanwise.utils import checks

MAX_POSITIONS = 1 << 31

DECODER = Layout(
    {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "score": "cls.output"},
    "model.layers",
    {
        **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
        **{"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"},
        **{"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "self_attn.o_proj": "attn_output"},
        **{"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"},
        **{"mlp.gate": "ffn_gate_inp", "mlp.experts.gate_proj": "ffn_gate_exps"},
        **{"mlp.experts.up_proj": "ffn_up_exps", "mlp.experts.down_proj": "ffn_down_exps"},
    },
)
FEED_FORWARD = {"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down"}


def common(settings: Settings) -> Config:
    """The config fields that every architecture has."""
    return {
        "vocab_size": settings.rows("token_embd.weight"),
        "hidden_size": settings.size("embedding_length"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.size("attention.head_count"),
        "max_position_embeddings": settings.size("context_length", most=MAX_POSITIONS),
    }


def decoder(settings: Settings, stem: str, model_type: str, theta: float = 10000, causal: bool = True) -> Config:
    """The config of a Llama-like decoder. `stem` starts its architecture's name, as "Qwen3" does "Qwen3ForCausalLM"."""
    settings.choice("attention.causal", causal, [causal])
    heads, labels = settings.heads, classifier_labels(settings)
    has_only_experts = not settings.get("feed_forward_length") and settings.get("expert_count")
    biases = (f"blk.{at}.attn_{name}.bias" for at in range(settings.layers) for name in ("q", "qkv"))
    return common(settings) | {
        "architectures": [stem + ("ForSequenceClassification" if labels else "ForCausalLM")],
        "model_type": model_type,
        "intermediate_size": 1 if has_only_experts else settings.size("feed_forward_length", most=MAX_POSITIONS),
        "num_key_value_heads": heads.num_kv_heads,
        "head_dim": heads.head_dim,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": settings.has(*biases),
        "tie_word_embeddings": not settings.has("output.weight"),
        "rope_theta": settings.number("rope.freq_base", theta),
        "rope_scaling": rope_scaling(settings),
        "partial_rotary_factor": _rotary_share(settings, heads.head_dim),
        **labels,
    }


def _rotary_share(settings: Settings, head_dim: int) -> float:
    """Slightly too large, since the family multiplies it by `head_dim` and rounds down."""
    return min(1, (settings.size("rope.dimension_count", head_dim, head_dim) + 0.25) / head_dim)


def rope_scaling(settings: Settings) -> Config | None:
    kind = settings.choice("rope.scaling.type", "linear", ("none", "linear", "yarn", "longrope"))
    factor = settings.number("rope.scaling.factor", settings.get("rope.scale_linear", 1)) or 1
    if kind == "yarn":
        scaling = {TRAINED: settings.get("rope.scaling.original_context_length") or None}
        scaling |= {name: settings.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")}
        attention_factor = settings.number("rope.scaling.yarn_attn_factor", 1 + math.log(max(1, factor)) / 10)
        attention_factor *= settings.number("rope.scaling.attn_factor", 1)
        return scaling | {"rope_type": "yarn", "factor": factor, "attention_factor": attention_factor}
    if kind == "linear" and factor != 1:
        return {"rope_type": "linear", "factor": factor}
    if kind == "longrope" or settings.has("rope_factors_long.weight"):
        return {
            "rope_type": "longrope",
            TRAINED: settings.size("rope.scaling.original_context_length", most=MAX_POSITIONS),
            "attention_factor": settings.number("rope.scaling.attn_factor", 1),
            **{f"{name}_factor": settings.vector(f"rope_factors_{name}.weight") for name in ("short", "long")},
        }
    if settings.has("rope_freqs.weight"):
        return {"rope_type": "divided", "divisors": settings.vector("rope_freqs.weight")}
    return None


def classifier_labels(settings: Settings) -> Config:
    """A classifier's labels, or nothing if the model has none."""
    names = settings.get("classifier.output_labels")
    if not settings.has("cls.output.weight"):
        return {}
    count = settings.rows("cls.output.weight")
    names = checks.items("classifier.output_labels", names or [f"LABEL_{index}" for index in range(count)], "names")
    return {"id2label": {str(index): name for index, name in enumerate(names)}}


def experts(settings: Settings) -> Config:
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def window(settings: Settings) -> Config:
    return {"sliding_window": settings.get("attention.sliding_window") or None}


def softcap(settings: Settings) -> Config:
    return {"final_logit_softcapping": settings.get("final_logit_softcapping")}
