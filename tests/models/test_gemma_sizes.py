"""Gemma 3 and Gemma 4 at their published sizes, built without weights."""

import pytest
import transformers

from tests.support import families, gemma


def published(width, inner, layers, heads, kv_heads, period=6, **others):
    """A Gemma 4's text config."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    types = ([gemma.SLIDING] * (period - 1) + [gemma.FULL]) * (layers // period)
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "layer_types": types} | others


def large(global_heads):
    return {"attention_k_eq_v": True, "num_global_key_value_heads": global_heads, "hidden_size_per_layer_input": 0}


SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
SMALL_TOWER = {"use_clipped_linears": True}
LARGE_TOWER = SIGLIP | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True}
TOWER3 = SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
E2B = published(1536, 6144, 35, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True)
PUBLISHED = {
    "E2B": ("gemma4", E2B, SMALL_TOWER, 4_797_113_600),
    "E4B": ("gemma4", published(2560, 10240, 42, 8, 2, num_kv_shared_layers=18), SMALL_TOWER, 7_632_344_064),
    "12B": ("gemma4_unified", published(3840, 15360, 48, 16, 8, **large(1)), {"mm_embed_dim": 3840}, 11_957_272_576),
    "26B-A4B": ("gemma4", published(2816, 2112, 30, 16, 8, **large(2), **EXPERTS), LARGE_TOWER, 25_805_933_872),
    "31B": ("gemma4", published(5376, 21504, 60, 32, 16, **large(4)), LARGE_TOWER, 31_273_086_512),
    "3-4B": ("gemma3", published(2560, 10240, 34, 8, 4, layer_types=None), TOWER3, 4_300_079_472),
    "3-27B": ("gemma3", published(5376, 21504, 62, 32, 16, head_dim=128, layer_types=None), TOWER3, 27_432_406_640),
}


@pytest.mark.slow
@pytest.mark.parametrize("size", PUBLISHED)
def test_the_published_sizes(size):
    """Without audio. Spanwise also reads what Transformers keeps as buffers: scalars, clamps and standardisation."""
    model_type, text, vision, count = PUBLISHED[size]
    auto = transformers.AutoModelForImageTextToText
    found, expected = families.parameter_counts(model_type, auto, text_config=text, vision_config=vision)
    buffers = 0 if model_type == "gemma3" else text["num_hidden_layers"]
    buffers += 16 * 7 * 4 * ("use_clipped_linears" in vision) + 2 * 1152 * ("standardize" in vision)
    assert found - buffers == expected == count
