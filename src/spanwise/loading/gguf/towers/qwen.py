"""The tower of Qwen3-VL and Qwen3.5."""

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings
from spanwise.loading.gguf.tensors import Shape, Tensors, computed
from spanwise.loading.gguf.towers.common import EPSILON, LAYERS, MAX_SIDE, statistics
from spanwise.utils import checks

STEMS = {"qwen3vl": "Qwen3VL", "qwen3vlmoe": "Qwen3VLMoe", "qwen35": "Qwen3_5", "qwen35moe": "Qwen3_5Moe"}
FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
MERGER = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
BLOCK = {
    **{"norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"},
    **{"norm2": "ln2", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"},
}


def read_qwen(settings: Settings, text: Settings, config: Config) -> tuple[Config, Layout]:
    settings.ignore("image_size", EPSILON)  # the converter derives the first, and copies the text model's for the other
    deepstack = [index for index, own in enumerate(settings.per_layer("is_deepstack_layers", False)) if own]
    if len(deepstack) != (expected := text.get("n_deepstack_layers", 0)):
        raise InvalidInputError(f"it has {len(deepstack)} deepstack layers, and the model takes {expected}.")
    vision = {
        "depth": settings.layers,
        "hidden_size": settings.size("embedding_length"),
        "intermediate_size": settings.size("feed_forward_length"),
        "num_heads": settings.heads.num_heads,
        "patch_size": settings.size("patch_size", most=MAX_SIDE),
        "temporal_patch_size": len(FRAMES),
        "spatial_merge_size": settings.size("spatial_merge_size", 2),
        "num_position_embeddings": settings.rows("v.position_embd.weight"),
        "deepstack_visual_indexes": deepstack,
    }
    sections = checks.items("rope.dimension_sections", text.get("rope.dimension_sections"), "sizes")
    limits = {name: settings.get(f"image_{name}") for name in ("min_pixels", "max_pixels")}
    own = {
        "architectures": [STEMS[text.architecture] + "".join(config["architectures"][0].partition("For")[1:])],
        "rope_parameters": {"mrope_section": sections, "mrope_interleaved": True},
        "vision_config": vision,
        "preprocessor_config": statistics(settings) | limits,
    }
    return own, _layout(deepstack)


def _layout(deepstack: list[int]) -> Layout:
    """The file numbers the deepstack's mergers by the layers that they read."""
    outer = {
        **{"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd"},
        **{"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"},
    }
    for index, layer in enumerate(deepstack):
        outer |= {f"deepstack_merger_list.{index}.{name}": f"v.deepstack.{layer}.{own}" for name, own in MERGER.items()}
    names = {f"model.visual.{name}": own for name, own in outer.items()}
    return Layout({**names, "model.visual.patch_embed.proj.weight": _frames}, "model.visual.blocks", BLOCK, LAYERS)


def _frames(tensors: Tensors, shape: Shape) -> LazyTensor:
    """The converter cuts the convolution into one for each frame."""
    slices = [tensors.get(name, *shape[:2], *shape[3:]) for name in FRAMES]
    return computed(shape, lambda *values: np.stack(values, axis=2), *slices)
