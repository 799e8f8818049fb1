"""Qwen3.5 and Qwen3-Next in GGUF, against Transformers and llama.cpp."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spanwise.core.errors import CheckpointError
from spanwise.loading.gguf.container import open_gguf
from tests.support import families, llama_cpp
from tests.support.families import assert_equals_reference, save, start
from tests.support.gguf_files import TYPE, note_blocks, settings_of, tensors_of, write

KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = 2, 6, 24, 16  # a block holds two heads' columns
HYBRID = {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"head_dim": 32, "linear_key_head_dim": KEY_DIM, "linear_value_head_dim": VALUE_DIM, "intermediate_size": 64},
    **{"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS},
}
EXPERTS = {
    **{"num_experts": 5, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
}
SETTINGS = {
    **{"ssm.conv_kernel": 4, "ssm.state_size": KEY_DIM, "ssm.inner_size": VALUE_HEADS * VALUE_DIM},
    **{"ssm.group_count": KEY_HEADS, "ssm.time_step_rank": VALUE_HEADS, "full_attention_interval": 2},
    **{"rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]},
}
ROUTING = {
    **{"expert_count": 5, "expert_used_count": 2, "feed_forward_length": None},
    **{"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 64},
}
FAMILIES = {
    "qwen35": ("qwen3_5_text", {}, {}),
    "qwen35moe": ("qwen3_5_moe_text", EXPERTS, ROUTING),
    "qwen3next": ("qwen3_next", EXPERTS, ROUTING),
}
SPARE = np.ones(4, np.float32)


def save_hybrid(folder, architecture, **config):
    """Transformers starts with decays that forget everything at once, which would hide a wrong state."""
    model_type, own, _ = FAMILIES[architecture]
    model = save(folder, model_type, **HYBRID | own | config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, 0)
    model.save_pretrained(folder)
    return model


def swap_value_heads(model, groups):
    """Takes the value heads as `[groups, rest]`, and transposes that."""

    def swap(values):
        values.copy_(values.unflatten(0, (groups, VALUE_HEADS // groups, -1)).transpose(0, 1).flatten(0, 2).clone())

    for net in (layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")):
        values = (own.weight[2 * KEY_HEADS * KEY_DIM :] for own in (net.in_proj_qkv, net.conv1d))
        rows = (own.weight for own in (net.in_proj_z, net.in_proj_a, net.in_proj_b))
        for own in *values, *rows, net.A_log, net.dt_bias, net.out_proj.weight.T:
            swap(own)


def split_qkvz(tensors):
    """Qwen3-Next's, whose first files had it whole."""
    for name in [name for name in tensors if "ssm_in" in name]:
        data, kind = tensors.pop(name)
        ends = np.cumsum([KEY_DIM, KEY_DIM, VALUE_HEADS // KEY_HEADS * VALUE_DIM])
        *qkv, z = (
            own.reshape(-1, data.shape[1]) for own in np.split(data.reshape(KEY_HEADS, -1, data.shape[1]), ends, 1)
        )
        tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(qkv), kind
        tensors[name.replace("ssm_in", "attn_gate")] = z, kind


def convert(folder, architecture, fuse=(), settings=None, edit=split_qkvz):
    model, is_tiled = save_hybrid(folder, architecture), architecture != "qwen3next"
    if is_tiled:
        swap_value_heads(model, KEY_HEADS)
    tensors = tensors_of(model, architecture, lambda name: TYPE.Q8_0 if "ffn" in name else TYPE.Q4_1, fuse)
    if is_tiled:
        swap_value_heads(model, VALUE_HEADS // KEY_HEADS)
    edit(tensors)
    metadata = settings_of(model, architecture, SETTINGS | FAMILIES[architecture][2] | (settings or {}))
    return write(folder / "model.gguf", metadata, tensors), model


@pytest.mark.parametrize(
    ("architecture", "fuse"),
    [("qwen35", ["attn_qkv_gate", "ssm_beta_alpha", "attn_qkv"]), ("qwen35moe", []), ("qwen3next", [])],
)
def test_each_keeps_its_blocks_splits_and_takes_an_adapter(tmp_path, monkeypatch, on_threads, architecture, fuse):
    path, model = convert(tmp_path, architecture, fuse)
    kept = note_blocks(monkeypatch)
    assert_equals_reference(llm := start(path), model)
    assert set(kept) == {True}
    families.assert_is_split(path, model)
    families.assert_takes_an_adapter(llm, model, tmp_path, r".*_attn\.\w*proj\w*")


def test_the_first_form_of_qwen3_next(tmp_path):
    path, model = convert(tmp_path, "qwen3next", edit=lambda tensors: None)
    assert_equals_reference(start(path), model)


def test_mtp_layers_are_counted_and_left_unread(tmp_path):
    settings = {"block_count": 4, "nextn_predict_layers": 1, "full_attention_interval": 4}
    settings["attention.recurrent_layers"] = [True, False, True, False]
    path, model = convert(tmp_path, "qwen35", [], settings, lambda own: own.update({"blk.3.nextn.enorm.weight": SPARE}))
    assert_equals_reference(start(path), model)


def test_ollamas_dialect(tmp_path):
    def edit(tensors):
        tensors |= {f"blk.{at}.ssm_dt": tensors.pop(f"blk.{at}.ssm_dt.bias") for at in (0, 2)}
        tensors |= dict.fromkeys(("mtp.fc.weight", "v.blk.0.attn_q.weight"), SPARE)

    settings = {"attention.head_count_kv": [0, 2, 0], "full_attention_interval": None, "feed_forward_length": 0}
    settings |= dict.fromkeys(("mrope_sections", "rope.mrope_section", "rope.dimension_sections"), (2, 1, 1))
    settings |= dict.fromkeys(("ssm.v_head_reordered", "rope.mrope_interleaved", "norm_top_k_prob"), True)
    settings |= {"vision.block_count": 1, "image_token_id": 7, "vision_start_token_id": 8}
    settings = {key: list(own) if isinstance(own, tuple) else own for key, own in settings.items()}
    path, model = convert(tmp_path, "qwen35moe", settings=settings, edit=edit)
    assert_equals_reference(start(path), model)


def test_what_does_not_fit_is_refused(tmp_path):
    for settings, cause in [
        ({"ssm.group_count": 4}, "time_step_rank must be a multiple of 4"),
        ({"nextn_predict_layers": 3}, "nextn_predict_layers must be an integer from 0 to 2"),
        ({"ssm.dt_b_c_rms": True}, "'qwen35.ssm.dt_b_c_rms', which is not supported"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            start(convert(tmp_path, "qwen35", settings=settings)[0])
    with pytest.raises(CheckpointError, match=r"blk\.0\.ssm_a in .* must be negative"):
        start(convert(tmp_path, "qwen35", edit=lambda own: own.update({"blk.0.ssm_a": np.ones(6, np.float32)}))[0])
    with pytest.raises(CheckpointError, match="has heads for 192 rows, not 224: check hf_overrides"):
        start(convert(tmp_path, "qwen35")[0], hf_overrides={"linear_key_head_dim": 32})


def add_mtp_layer(folder):
    """As published checkpoints have one."""
    tensors = load_file(folder / "model.safetensors")
    layer = {name.partition("layers.1.")[2]: own.clone() for name, own in tensors.items() if "layers.1." in name}
    width = len(layer["input_layernorm.weight"])
    norms = {f"{name}.weight": torch.ones(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    mtp = {f"layers.0.{name}": own for name, own in layer.items()} | norms | {"fc.weight": torch.ones(width, 2 * width)}
    save_file(tensors | {f"mtp.{name}": own for name, own in mtp.items()}, folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [("qwen35", []), ("qwen35moe", []), ("qwen35moe", ["--fuse-qkv", "--fuse-gate-up-exps"]), ("qwen3next", [])],
)
def test_against_llama_cpp(tmp_path, on_threads, architecture, flags):
    """Rows of 256 take K-quants, each block of which holds two value heads' columns."""
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256)
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_attention_heads": 8}
    model = save_hybrid(tmp_path, architecture, **sizes, initializer_range=0.05)
    add_mtp_layer(tmp_path)
    path = llama_cpp.convert(tmp_path, tmp_path / "gguf/model.gguf", *flags, pre="qwen35")
    llama_cpp.assert_all_agree(tmp_path, path, model)
    small = llama_cpp.assert_agrees_when_quantised(path)
    assert open_gguf(small).tensors["blk.0.ssm_out.weight"].type.name == "Q4_K"
    split = {"two ranks": llama_cpp.own_logprobs(small, tensor_parallel_size=2)}
    llama_cpp.assert_within(split, llama_cpp.own_logprobs(small), 1e-4)
