"""Gemma 4's tower, and the unified model's embedder of patches. Their audio tensors are left unread."""

import math

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.gguf.layout import Config, Layout, Names
from spanwise.loading.gguf.settings import Heads, Settings
from spanwise.loading.gguf.tensors import Shape, Tensors, computed
from spanwise.loading.gguf.towers.common import EPSILON, LAYERS, MAX_SIDE

AUDIO = ("a.", "mm.a.")
PATCHES, POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
PROJECTION = {"model.embed_vision.embedding_projection": "mm.input_projection"}
MATRICES = {
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_out",
}
LAYER = {
    **MATRICES,  # for their bounds
    **{f"{name}.linear": own for name, own in MATRICES.items()},
    **{"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
    **{"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"},
    **{"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"},
}


def read_tower(settings: Settings, text: Settings, config: Config) -> tuple[Config, Layout]:
    num_heads = settings.size("attention.head_count")
    dim = max(1, settings.rows(f"{LAYERS}.0.attn_q.weight") // num_heads)
    heads = Heads(num_heads, settings.rows(f"{LAYERS}.0.attn_k.weight") // dim, dim)
    vision = _patches(settings) | {
        "hidden_size": settings.size("embedding_length"),
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.layers,
        **{"num_attention_heads": num_heads, "num_key_value_heads": heads.num_kv_heads, "head_dim": dim},
        "position_embedding_size": settings.rows(POSITIONS),
        "pooling_kernel_size": settings.size("projector.scale_factor", 3),
        "use_clipped_linears": settings.has(f"{LAYERS}.0.attn_q.input_min"),
        "standardize": settings.has("v.std_bias"),
    }
    names: Names = {
        **{"patch_embedder.input_proj.weight": _convolution, "patch_embedder.position_embedding_table": POSITIONS},
        **{"std_bias": "v.std_bias", "std_scale": "v.std_scale"},
    }
    own = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "vision_config": vision,
        # The file does not say. The sizes that have per-layer embeddings, E2B and E4B, are the causal ones.
        "use_bidirectional_attention": None if config["hidden_size_per_layer_input"] else "vision",
    }
    return own, _layout("model.vision_tower", names)._replace(heads=[heads] * settings.layers)


def read_unified(settings: Settings, text: Settings, config: Config) -> tuple[Config, Layout]:
    vision = _patches(settings)
    settings.ignore("projector.scale_factor")
    side = math.isqrt(settings.shape(PATCHES)[-1] // 3)
    vision |= {
        "pooling_kernel_size": side // vision["patch_size"],
        "mm_embed_dim": settings.size("embedding_length"),
        "mm_posemb_size": settings.rows(POSITIONS),
    }
    names: Names = {
        "patch_ln1.weight": lambda tensors, shape: tensors.get("v.patch_norm.1.weight", *shape).rows(_by_pixel(shape)),
        "patch_ln1.bias": lambda tensors, shape: tensors.get("v.patch_norm.1.bias", *shape).rows(_by_pixel(shape)),
        "patch_dense.weight": lambda tensors, shape: tensors.get(PATCHES, *shape).columns(_by_pixel(shape)),
        **{"patch_dense": "v.patch_embd", "patch_ln2": "v.patch_norm.2", "pos_norm": "v.patch_norm.3"},
        "pos_embedding": _positions,
    }
    own = {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "vision_config": vision}
    return own, _layout("model.vision_embedder", names)._replace(heads=[])


def _patches(settings: Settings) -> Config:
    """What both kinds share. The converter makes up `image_size`, and the model itself normalises the pixels."""
    settings.ignore("image_size")
    for name, neutral in (("image_mean", [0] * 3), ("image_std", [1] * 3)):
        settings.choice(name, neutral, [neutral])
    return {"patch_size": settings.size("patch_size", most=MAX_SIDE), "rms_norm_eps": settings.number(EPSILON, 1e-6)}


def _layout(prefix: str, names: Names) -> Layout:
    outer = {f"{prefix}.{name}": own for name, own in names.items()}
    return Layout(outer | PROJECTION, f"{prefix}.encoder.layers", LAYER, LAYERS, unused=AUDIO)


def _by_pixel(shape: Shape) -> Array:
    """Where the file has each of a patch's values: it keeps each colour together, and Transformers each pixel."""
    return np.arange(shape[-1]).reshape(3, -1).T.ravel()


def _convolution(tensors: Tensors, shape: Shape) -> LazyTensor:
    side = math.isqrt(shape[1] // 3)
    return computed(shape, lambda values: values.transpose(0, 2, 3, 1), tensors.get(PATCHES, shape[0], 3, side, side))


def _positions(tensors: Tensors, shape: Shape) -> LazyTensor:
    count, axes, width = shape
    return computed(shape, lambda values: values.swapaxes(0, 1), tensors.get(POSITIONS, axes, count, width))
