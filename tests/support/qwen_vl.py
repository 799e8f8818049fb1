"""Tiny random checkpoints of Qwen's vision models, in the published layout, and Transformers' inputs for them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support import families, tiny

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
PLACEHOLDER = "".join(MARKERS)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '" + PLACEHOLDER + "' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROTARY = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 1], "mrope_interleaved": True}
TEXT = families.SIZES | {"num_hidden_layers": 3, "head_dim": 16, "rope_parameters": ROTARY}
HYBRID = {
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 64},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}  # so gate_up_proj is square
FAMILIES = {
    "qwen3_vl": {},
    "qwen3_vl_moe": EXPERTS,
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 24},
}
VISION = {
    **{"depth": 3, "hidden_size": 48, "intermediate_size": 56, "num_heads": 2, "patch_size": 4},
    **{"out_hidden_size": TEXT["hidden_size"], "num_position_embeddings": 25, "initializer_range": 0.1},
}
PROCESSOR = {
    **{"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 4, "temporal_patch_size": 2},
    **{"merge_size": 2, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.2]},
}


def save(folder, family, auto=transformers.AutoModelForImageTextToText):
    """Gives the model, with its `tokenizer`."""
    backend = tiny.byte_level_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *MARKERS])
    tokenizer = tiny.save_tokenizer(folder, backend, chat_template=TEMPLATE)
    start, pad, end = tokenizer.convert_tokens_to_ids(MARKERS)
    model = families.save(
        *(folder, family, auto),
        text_config=TEXT | FAMILIES[family] | {"rope_parameters": dict(ROTARY)},
        vision_config=VISION | {"deepstack_visual_indexes": [0, 2] if "vl" in family else []},
        **{"vision_start_token_id": start, "image_token_id": pad, "vision_end_token_id": end},
    )
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # or the state would be forgotten at once
            parameter.uniform_(-5, 0)
    model.save_pretrained(folder, save_original_format=False)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    model.tokenizer = tokenizer
    return model


def edit_tensors(folder, edit):
    """`edit` gives a tensor's replacement, or None to drop it."""
    edited = {name: edit(name, tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(
        {name: own.contiguous().clone() for name, own in edited.items() if own is not None},
        folder / "model.safetensors",
    )


def reference_inputs(model, ids, images, **options):
    """`ids` have one pad token for each image."""
    pixels = Qwen2VLImageProcessorPil(**json.loads(json.dumps(PROCESSOR)) | options)(images, return_tensors="pt")
    pad, counts = model.config.image_token_id, iter(pixels.image_grid_thw.prod(1) // 4)
    ids = torch.tensor([[each for token in ids for each in [token] * (int(next(counts)) if token == pad else 1)]])
    return {"input_ids": ids, "mm_token_type_ids": (ids == pad).int(), **pixels}
