"""The towers that are built on SigLIP: Gemma 3's and SmolVLM's."""

from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings
from spanwise.loading.gguf.towers.common import EPSILON, LAYERS, MAX_SIDE, statistics

OUTER = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
}
LAYER = {
    **{"layer_norm1": "ln1", "layer_norm2": "ln2", "self_attn.out_proj": "attn_out"},
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
}
GEMMA3_PROJECTOR = {
    "model.multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
    "model.multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
}


def read_gemma3(settings: Settings, text: Settings, config: Config) -> tuple[Config, Layout]:
    vision, layout = _siglip(settings, "model.vision_tower", GEMMA3_PROJECTOR)
    cells = vision["image_size"] // vision["patch_size"] // settings.size("projector.scale_factor", 4)
    own = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "vision_config": vision,
        "mm_tokens_per_image": cells**2,
        "preprocessor_config": statistics(settings),
    }
    return own, layout._replace(norm_offset=1)


def read_idefics3(settings: Settings, text: Settings, config: Config) -> tuple[Config, Layout]:
    connector = {"model.connector.modality_projection.proj": "mm.model.fc"}
    vision, layout = _siglip(settings, "model.vision_model", connector)
    longest = settings.size("preproc_image_size", 4 * vision["image_size"], 4 * MAX_SIDE)
    own = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": config,
        "vision_config": vision,
        "scale_factor": settings.size("projector.scale_factor", 2),
        "preprocessor_config": statistics(settings) | {"size": {"longest_edge": longest}},
    }
    return own, layout


def _siglip(settings: Settings, prefix: str, projector: dict[str, str]) -> tuple[Config, Layout]:
    """Older converters swapped the names of the MLP's two matrices, and guessed its width."""
    settings.ignore("feed_forward_length")
    width, up, down = settings.size("embedding_length"), "ffn_up", "ffn_down"
    if settings.rows(f"{LAYERS}.0.{down}.weight") != width:
        up, down = down, up
    vision = {
        "hidden_size": width,
        "intermediate_size": settings.rows(f"{LAYERS}.0.{up}.weight"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads.num_heads,
        **{name: settings.size(name, most=MAX_SIDE) for name in ("image_size", "patch_size")},
        "layer_norm_eps": settings.number(EPSILON, 1e-6),
    }
    outer = {f"{prefix}.{name}": own for name, own in OUTER.items()} | projector
    return vision, Layout(outer, f"{prefix}.encoder.layers", LAYER | {"mlp.fc1": up, "mlp.fc2": down}, LAYERS)
