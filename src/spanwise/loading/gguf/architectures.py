"""From a GGUF file's settings to the config of a family, as Transformers would have saved it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from spanwise.core.errors import InvalidInputError
from spanwise.layers.rotary import TRAINED
from spanwise.loading.gguf import layouts
from spanwise.loading.gguf.layouts import Layout
from spanwise.loading.gguf.settings import Settings
from spanwise.utils import checks

Config = dict[str, Any]

MAX_POSITIONS = 1 << 31
GEMMA3_27B_LAYERS = 62


class Heads(NamedTuple):
    queries: int
    keys: int
    dim: int

    @classmethod
    def read(cls, settings: Settings) -> "Heads":
        queries = settings.size("attention.head_count")
        counts = set(settings.per_layer("attention.head_count_kv", queries)) - {0}  # a layer may have no attention
        keys = checks.integer("head_count_kv", counts.pop() if len(counts) == 1 else list(counts), 1, queries)
        if queries % keys:
            raise checks.invalid("head_count_kv", f"a divisor of head_count ({queries})", keys)
        dim = settings.size("attention.key_length", settings.size("embedding_length") // queries)
        settings.choice("attention.value_length", dim, [dim])
        return cls(queries, keys, dim)


def _common(settings: Settings, heads: Heads) -> Config:
    return {
        "vocab_size": settings.rows("token_embd.weight"),
        "hidden_size": settings.size("embedding_length"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": heads.queries,
        "max_position_embeddings": settings.size("context_length", most=MAX_POSITIONS),
    }


def _decoder(settings: Settings, heads: Heads, stem: str, model_type: str, theta: float = 10000) -> Config:
    settings.choice("attention.causal", True, [True])
    labels = _labels(settings)
    return _common(settings, heads) | {
        "architectures": [stem + ("ForSequenceClassification" if labels else "ForCausalLM")],
        "model_type": model_type,
        "intermediate_size": settings.size("feed_forward_length", most=MAX_POSITIONS),  # unused if all are experts
        "num_key_value_heads": heads.keys,
        "head_dim": heads.dim,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": settings.has("blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
        "tie_word_embeddings": not settings.has("output.weight"),
        "rope_theta": settings.number("rope.freq_base", theta),
        "rope_scaling": _rope_scaling(settings),
        # The family rounds the product down.
        "partial_rotary_factor": min(
            1, (settings.size("rope.dimension_count", heads.dim, heads.dim) + 0.25) / heads.dim
        ),
        **labels,
    }


def _rope_scaling(settings: Settings) -> Config | None:
    kind = settings.choice("rope.scaling.type", "linear", ("none", "linear", "yarn", "longrope"))
    factor = settings.number("rope.scaling.factor", settings.get("rope.scale_linear", 1)) or 1
    if kind == "yarn":
        scaling = {TRAINED: settings.get("rope.scaling.original_context_length") or None}
        scaling |= {name: settings.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")}
        sharpening = settings.number("rope.scaling.yarn_attn_factor", 1 + math.log(max(1, factor)) / 10)
        sharpening *= settings.number("rope.scaling.attn_factor", 1)
        return scaling | {"rope_type": "yarn", "factor": factor, "attention_factor": sharpening}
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


def _labels(settings: Settings) -> Config:
    """A classifier's labels, or nothing if the model has none."""
    names = settings.get("classifier.output_labels")
    if not settings.has("cls.output.weight"):
        return {}
    count = settings.rows("cls.output.weight")
    names = checks.items("classifier.output_labels", names or [f"LABEL_{index}" for index in range(count)], "names")
    return {"id2label": {str(index): name for index, name in enumerate(names)}}


def _experts(settings: Settings) -> Config:
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def _window(settings: Settings) -> Config:
    return {"sliding_window": settings.get("attention.sliding_window") or None}


def _llama(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    """Also Mistral and Mixtral."""
    own = _window(settings) | {"mlp_bias": settings.has("blk.0.ffn_up.bias")}
    stem = "Mistral" if own["sliding_window"] else "Llama"
    if settings.get("expert_count"):
        stem, own = "Mixtral", own | _experts(settings)
    return _decoder(settings, heads, stem, stem.lower()) | own, layouts.LLAMA


def _qwen2(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    return _decoder(settings, heads, "Qwen2", "qwen2"), layouts.DECODER


def _qwen3(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    return _decoder(settings, heads, "Qwen3", "qwen3"), layouts.DECODER


def _qwen3_moe(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    own = {
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": bool(settings.get("expert_weights_norm", True)),
    }
    return _decoder(settings, heads, "Qwen3Moe", "qwen3_moe") | _experts(settings) | own, layouts.DECODER


def _gemma3(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    config = _decoder(settings, heads, "Gemma3", "gemma3_text", theta=1e6) | _window(settings)
    if isinstance(settings.get(name := "attention.sliding_window_pattern"), list):
        config["layer_types"] = [f"{'sliding' if own else 'full'}_attention" for own in settings.per_layer(name)]
    else:
        config["sliding_window_pattern"] = settings.size(name, 6)
    # The file does not hold the queries' scale. Only in the 27B model is it not that of a head's size.
    is_largest = settings.layers == GEMMA3_27B_LAYERS
    config["query_pre_attn_scalar"] = config["hidden_size"] // heads.queries if is_largest else heads.dim
    return config | {"rope_local_base_freq": settings.number("rope.freq_base_swa", 10000)}, layouts.GEMMA3


def _phi3(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    return _decoder(settings, heads, "Phi3", "phi3") | _window(settings), layouts.PHI3


def _lfm2(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    config = _decoder(settings, heads, "Lfm2", "lfm2")
    kinds = ["full_attention" if count else "conv" for count in settings.per_layer("attention.head_count_kv")]
    own = {
        "layer_types": kinds,
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "conv_bias": settings.has(*(f"blk.{at}.shortconv.conv.bias" for at in range(len(kinds)))),
    }
    return config | own, layouts.LFM2


def _internlm2(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    config = _decoder(settings, heads, "InternLM2", "internlm2")
    return config | {"bias": config["attention_bias"]}, layouts.INTERNLM2


def _chatglm(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    settings.choice("attention.causal", True, [True])
    settings.choice("rope.dimension_count", heads.dim // 2, [heads.dim // 2])
    common = _common(settings, heads)
    config = {
        "architectures": ["ChatGLMModel"],
        "model_type": "chatglm",
        "padded_vocab_size": common["vocab_size"],
        "hidden_size": common["hidden_size"],
        "num_layers": common["num_hidden_layers"],
        "seq_length": common["max_position_embeddings"],
        "ffn_hidden_size": settings.size("feed_forward_length"),
        "num_attention_heads": heads.queries,
        "multi_query_attention": True,
        "multi_query_group_num": heads.keys,
        "kv_channels": heads.dim,
        "layernorm_epsilon": settings.number("attention.layer_norm_rms_epsilon"),
        "add_qkv_bias": settings.has("blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
        "rope_ratio": settings.number("rope.freq_base", 10000) / 10000,
    }
    return config, layouts.CHATGLM


def _gpt2(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    settings.choice("attention.causal", True, [True])
    own = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_inner": settings.size("feed_forward_length"),
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
        "tie_word_embeddings": not settings.has("output.weight"),
    }
    return _common(settings, heads) | own, layouts.GPT2


def _bert(settings: Settings, heads: Heads) -> tuple[Config, Layout]:
    """Also RoBERTa and XLM-RoBERTa, whose unused positions were cut off, and DistilBERT, which has no token types."""
    settings.choice("attention.causal", False, [False])
    labels, has_types = _labels(settings), settings.has("token_types.weight")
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
    return _common(settings, heads) | own | labels, layouts.BERT if has_types else layouts.DISTILBERT


ARCHITECTURES: dict[str, Callable[[Settings, Heads], tuple[Config, Layout]]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "lfm2": _lfm2,
    "internlm2": _internlm2,
    "chatglm": _chatglm,
    "gpt2": _gpt2,
    "bert": _bert,
}
"""By `general.architecture`."""
