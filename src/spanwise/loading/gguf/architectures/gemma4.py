"""Gemma 4's text model, whose sliding and global layers differ in their heads."""

from spanwise.loading.gguf.architectures.common import common, softcap
from spanwise.loading.gguf.architectures.gemma3 import GEMMA3
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Heads, Settings
from spanwise.utils import checks

UNROTATED_DIVISOR = 1e20
"""A frequency that is divided by more than this stands for a pair that is not rotated."""
GEMMA4 = Layout(
    {
        **GEMMA3.outer,
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    },
    "model.layers",
    {
        **GEMMA3.inner,
        **{"layer_scalar": "layer_output_scale.weight", "per_layer_input_gate": "inp_gate"},
        **{"per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm"},
        **{"router.proj": "ffn_gate_inp", "router.scale": "ffn_gate_inp.scale"},
        **{"router.per_expert_scale": "ffn_down_exps.scale", "pre_feedforward_layernorm_2": "pre_ffw_norm_2"},
        **{f"post_feedforward_layernorm_{branch}": f"post_ffw_norm_{branch}" for branch in (1, 2)},
        **{f"experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
    },
)


def read_gemma4(settings: Settings) -> tuple[Config, Layout]:
    settings.choice("attention.causal", True, [True])
    count, slides = settings.layers, settings.per_layer(name := "attention.sliding_window_pattern")
    if not isinstance(settings.get(name), list) or slides[-1]:
        raise checks.invalid(name, "a list that ends with a global layer", settings.get(name))
    shared = checks.integer("shared_kv_layers", settings.get("attention.shared_kv_layers", 0), 0, count - 1)
    heads, inner = _heads(settings, slides), settings.per_layer("feed_forward_length")
    layers = [
        {"head_dim": own.head_dim, "num_key_value_heads": own.num_kv_heads, "intermediate_size": width}
        for own, width in zip(heads, inner, strict=True)
    ]
    has_values = (settings.has(f"blk.{at}.attn_v.weight", f"blk.{at}.attn_qkv.weight") for at in range(count - shared))
    config = common(settings) | layers[0] | softcap(settings) | _per_layer_embeddings(settings) | _experts(settings)
    config |= {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "layer_types": [f"{'sliding' if own else 'full'}_attention" for own in slides],
        "per_layer_config": {str(index): own for index, own in enumerate(layers) if own != layers[0]},
        "sliding_window": settings.get("attention.sliding_window"),
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": not all(has_values),
        "attention_bias": settings.has("blk.0.attn_output.bias"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope_parameters(settings, heads[-1].head_dim),
        "tie_word_embeddings": not settings.has("output.weight"),
    }
    unused = tuple(f"blk.{at}.attn_{name}" for at in range(count - shared, count) for name in "kv")
    return config, GEMMA4._replace(heads=heads, unused=unused)


def _heads(settings: Settings, slides: list[bool]) -> list[Heads]:
    dims = []
    for ending in ("", "_swa"):
        dims.append(dim := settings.size(f"attention.key_length{ending}"))
        for name in ("attention.value_length", "rope.dimension_count"):
            settings.choice(name + ending, dim, [dim])
    num_heads, counts = settings.size("attention.head_count"), settings.per_layer("attention.head_count_kv")
    kv_heads = [checks.integer("head_count_kv", count, 1, num_heads) for count in counts]
    return [Heads(num_heads, own, dims[bool(is_sliding)]) for own, is_sliding in zip(kv_heads, slides, strict=True)]


def _rope_parameters(settings: Settings, dim: int) -> Config:
    """`rope_freqs` has the global layers' divisors, which only say how many of their pairs are rotated."""
    divisors = settings.vector("rope_freqs.weight")
    rotated = divisors.count(1)
    if len(divisors) != dim // 2 or not all(own > UNROTATED_DIVISOR for own in divisors[rotated:]):
        raise checks.invalid("the tensor rope_freqs.weight", f"{dim // 2} divisors: ones, and then 1e30", divisors)
    full = {"rope_type": "proportional", "partial_rotary_factor": min(1, (2 * rotated + 0.5) / dim)}  # rounded down
    return {
        "full_attention": full | {"rope_theta": settings.number("rope.freq_base", 1e6)},
        "sliding_attention": {"rope_theta": settings.number("rope.freq_base_swa", 1e4)},
    }


def _per_layer_embeddings(settings: Settings) -> Config:
    if not settings.get(name := "embedding_length_per_layer_input"):
        return {"hidden_size_per_layer_input": 0}
    return {
        "hidden_size_per_layer_input": settings.size(name),
        "vocab_size_per_layer_input": settings.rows("per_layer_token_embd.weight"),
        "pad_token_id": settings.vocabulary.id_of("padding"),
    }


def _experts(settings: Settings) -> Config:
    if not settings.get("expert_count"):
        return {}
    return {
        "enable_moe_block": True,
        "num_experts": settings.size("expert_count"),
        "top_k_experts": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
    }
