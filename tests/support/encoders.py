"""Tiny random checkpoints of the newer encoders, and what Transformers makes of them."""

import torch
import transformers
from torch.testing import assert_close

from spanwise import PoolingParams
from tests.support import tiny

PROMPTS = [tiny.random_ids(length, seed=length) for length in (1, 9, 70, 300)]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
HEADS = {
    "none": transformers.AutoModel,
    "masked": transformers.AutoModelForMaskedLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}
SIZES = {
    **{"vocab_size": tiny.VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4},
    **{"num_hidden_layers": 2, "max_position_embeddings": 320, "pad_token_id": 1, "num_labels": 3},
}
FAMILIES = {
    "mpnet": {},
    "modernbert": {
        **{"num_hidden_layers": 4, "local_attention": 20, "global_rope_theta": 900.0, "local_rope_theta": 50.0},
        **{"bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2, "norm_eps": 1e-3},
    },
    "nomic_bert": {"layer_norm_eps": 1e-3},
    "gemma3_text": {
        **{"use_bidirectional_attention": True, "sliding_window": 20, "num_key_value_heads": 1, "head_dim": 32},
        **{"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32},
    },
}
NOMIC = {
    **{"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "vocab_size": 325, "type_vocab_size": 2},
    **{"n_embd": 64, "n_inner": 96, "n_head": 4, "n_layer": 2, "n_positions": 512, "pad_vocab_size_multiple": 10},
    **{"activation_function": "swiglu", "layer_norm_epsilon": 1e-3, "prenorm": False, "max_trained_positions": 128},
    **{"rotary_emb_base": 300, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None},
    **{"rotary_scaling_factor": None, "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False},
}
"""A config with the names of Nomic's own code."""


def save(folder, family, head="none", original_format=True, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | config)
    model = HEADS[head].from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * (1 if "relative_attention_bias" in name else 0.12))
    model.save_pretrained(folder, save_original_format=original_format)
    return model


def start(folder, **options):
    return tiny.load(folder, **{"skip_tokenizer_init": True} | options)


def encode(llm, prompts, task="token_embed", **options):
    """Before any activation."""
    params = PoolingParams(task=task, use_activation=False)
    return [result.outputs.data for result in llm.encode(prompts, params, use_tqdm=False, **options)]


def reference_states(model, prompts=PROMPTS):
    return [model.base_model(torch.tensor([ids]))[0][0] for ids in prompts]


def assert_equals_reference(llm, model, head="none"):
    """Each position's final state, from ids and from embeddings, and the head's logits."""
    states = reference_states(model)
    assert_close(encode(llm, PROMPTS), states, **CLOSE)
    rows = [{"prompt_embeds": model.get_input_embeddings()(torch.tensor(ids))} for ids in PROMPTS]
    assert_close(encode(llm, rows), states, **CLOSE)
    if head in ("sequence", "token"):
        logits = [model(torch.tensor([ids])).logits[0] for ids in PROMPTS]
        assert_close(encode(llm, PROMPTS, "classify" if head == "sequence" else "token_classify"), logits, **CLOSE)
