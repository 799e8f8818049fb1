"""Tiny random Gemmas, in the shapes of the published sizes."""

import json

import tokenizers
import torch
import transformers

from tests.support import families, tiny

SLIDING, FULL = "sliding_attention", "full_attention"
COMMON = {
    **{"head_dim": 16, "global_head_dim": 32, "sliding_window": families.WINDOW, "final_logit_softcapping": 3.0},
    **{"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "rms_norm_eps": 1e-3},
}
LARGE = COMMON | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
TEXTS = {
    "E2B": COMMON
    | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": tiny.VOCABULARY}
    | {"pad_token_id": 5},
    "26B": LARGE
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40},
    "12B": LARGE,
}
TOWER = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 2}
TOWER4 = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 3400, "initializer_range": 0.2}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "subsampling_conv_channels": [4, 2]}
VISIONS = {
    "E2B": TOWER4 | {"use_clipped_linears": True},
    "26B": TOWER4 | {"standardize": True},
    "12B": {"patch_size": 2, "mm_embed_dim": 40, "output_proj_dims": 40},
    "gemma3": TOWER | {"image_size": 20, "vision_use_head": False},
}
GEMMA3 = {"head_dim": 20, "sliding_window": families.WINDOW, "query_pre_attn_scalar": 24, "sliding_window_pattern": 2}
MARKS = {
    "gemma3": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    "gemma4": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + '\\n' }}{% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{{ '\\n' }}{% endfor %}model"
)


def randomise(model):
    """Moves what Transformers starts at a value that would hide a mistake, beyond what `families.save` moves."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("embed_tokens.weight", "embed_tokens_per_layer.weight")):  # the pad id's rows are zeros
            tensor.normal_(0, 0.1)
        elif name.endswith(("position_embedding_table", "pos_embedding", "mm_input_projection_weight", "std_bias")):
            tensor.normal_(0, 0.5)
        elif name.endswith(("std_scale", "input_max", "output_max")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("input_min", "output_min")):
            tensor.uniform_(-1.5, -0.5)
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            tensor.mul_(0.3)  # Gemma 4 does not scale its scores, which would magnify every rounding
    return model


def save_text(folder, size, dtype=torch.float32, **changes):
    """Gives the model in float32."""
    model_type = "gemma4_unified_text" if size == "12B" else "gemma4_text"
    model = randomise(families.save(folder, model_type, **TEXTS[size] | changes))
    model.to(dtype).save_pretrained(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def save_tokenizer(folder, size):
    """Of bytes and, as Gemma's, of runs of newlines."""
    merges, marks = [("Ċ", "Ċ"), ("ĊĊ", "ĊĊ"), ("ĊĊ", "Ċ")], MARKS["gemma3" if size == "gemma3" else "gemma4"]
    placeholder = marks["boi_token" if size == "gemma3" else "image_token"]  # it has an id that `random_ids` lacks
    pieces = [
        placeholder,
        "<s>",
        "</s>",
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
        *map("".join, merges),
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    return tiny.save_tokenizer(folder, backend, extra_special_tokens=marks, chat_template=template)


def save_with_images(folder, size, original_format=True):
    """`size` is "gemma3" or a size of Gemma 4. Gives the model and its tokenizer."""
    tokenizer = save_tokenizer(folder, size)
    parts = {"text_config": families.SIZES | TEXTS.get(size, GEMMA3), "vision_config": VISIONS[size]}
    if size == "gemma3":
        model_type, parts = size, parts | {"mm_tokens_per_image": 25, "image_token_index": tokenizer.image_token_id}
        transformers.Gemma3ImageProcessorPil(size={"height": 20, "width": 20}).save_pretrained(folder)
    else:
        model_type = "gemma4_unified" if size == "12B" else "gemma4"
        parts |= {"image_token_id": tokenizer.image_token_id, "audio_config": AUDIO if size == "E2B" else None}
        processor = transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70).to_dict()
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    model = randomise(families.save(folder, model_type, transformers.AutoModelForImageTextToText, **parts))
    model.save_pretrained(folder, save_original_format=original_format)
    return model, tokenizer
