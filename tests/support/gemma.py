"""Tiny random Gemmas, in the shapes of the published sizes."""

import torch
import transformers

from tests.support import families, tiny

SLIDING, FULL = "sliding_attention", "full_attention"
COMMON = {
    **{"head_dim": 16, "global_head_dim": 32, "sliding_window": families.WINDOW, "final_logit_softcapping": 3.0},
    **{"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]},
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


def randomise(model):
    """Moves what Transformers starts at a value that would hide a mistake, beyond what `families.save` moves."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("embed_tokens.weight", "embed_tokens_per_layer.weight")):  # the pad id's rows are zeros
            tensor.normal_(0, 0.1)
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
