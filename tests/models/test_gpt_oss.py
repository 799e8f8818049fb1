"""gpt-oss against Transformers, in floating point and in MXFP4."""

import functools
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from spanwise.kernels.formats.blocks import BlockTensor
from tests.support import families, tiny
from tests.support.families import edit_config, start
from tests.support.matrix import CONDITIONS, Matrix
from tests.support.quantised import assert_drafts_for_itself, packed_matrices, save_gpt_oss, save_mxfp4, weights_of

SAVERS = {"floats": save_gpt_oss, "mxfp4": save_mxfp4}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("gpt_oss")), save_mxfp4(folder)


@pytest.mark.parametrize("kind", [slow("floats"), "mxfp4"])
def test_it_equals_the_reference(tmp_path, on_threads, kind):
    """Two ranks cut the experts inside a block."""
    model = SAVERS[kind](tmp_path)
    families.assert_equals_reference(llm := start(tmp_path, model_impl="spanwise"), model)
    families.assert_int8_stays_close(tmp_path, model)
    families.assert_is_split(tmp_path, model)
    families.assert_takes_an_adapter(llm, model, tmp_path, r".*_attn\.\w_proj")


def test_the_tiny_model_reaches_its_clamps_and_uses_its_sinks(tmp_path):
    model = save_gpt_oss(tmp_path)
    first, expected = model.model.layers[0], tiny.reference_scores(model, families.IDS)
    first.mlp.experts.limit = 100
    assert (unclamped := tiny.reference_scores(model, families.IDS)) != pytest.approx(expected, abs=0.05)
    first.self_attn.sinks.fill_(-100)
    assert tiny.reference_scores(model, families.IDS) != pytest.approx(unclamped, abs=0.05)


@pytest.mark.parametrize("removed", [(), slow(("layer_types", "num_experts_per_tok", "rope_scaling", "rope_theta"))])
def test_the_published_form_of_a_config(tmp_path, removed):
    model = save_gpt_oss(tmp_path)
    scaling = dict(model.config.rope_parameters)
    older = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    edit_config(tmp_path, "rope_parameters", "swiglu_alpha", experts_per_token=2, initial_context_length=4096, **older)
    edit_config(tmp_path, *removed)
    families.assert_equals_reference(start(tmp_path), model)


def test_mxfp4_runs_on_the_portable_kernels(packed, on_threads, monkeypatch, caplog):
    monkeypatch.setenv("SPANWISE_KERNELS", "portable")
    families.assert_equals_reference(start(packed[0]), packed[1])
    families.assert_is_split(*packed)
    assert "widen" not in caplog.text


def test_experts_that_were_not_converted_are_read_as_floats(tmp_path):
    model = save_mxfp4(tmp_path, kept="layers.1.")
    families.assert_equals_reference(start(tmp_path, quantization="mxfp4"), model)


@pytest.mark.parametrize("kernels", ["", "portable"])
def test_every_mxfp4_code_keeps_its_value_under_every_scale(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    save_mxfp4(tmp_path)
    name, tensors = "model.layers.0.mlp.experts.down_proj", load_file(tmp_path / "model.safetensors")
    scales = tensors[f"{name}_scales"]
    scales.copy_(torch.arange(scales.numel()).view_as(scales) % 256)
    save_file(tensors, tmp_path / "model.safetensors")
    expected = convert_moe_packed_tensors(tensors[f"{name}_blocks"], scales, dtype=torch.float32)
    assert torch.equal(torch.stack([weights_of(own).T for own in packed_matrices(tmp_path, name)]), expected)


@pytest.mark.native
def test_mxfp4_is_never_widened(packed, monkeypatch):
    monkeypatch.setattr(BlockTensor, "floats", lambda _: pytest.fail("The blocks were read as floats."))
    matrices = packed_matrices(packed[0], "gate_up_proj", quantization="int4")
    assert {8 * (own.matrix.bytes - own.bias.nbytes) / own.count for own in matrices} == {4.5}


@pytest.mark.native
@pytest.mark.parametrize("condition", [own if own == "preempted" else slow(own) for own in CONDITIONS])
def test_no_bit_changes_in_mxfp4(packed, condition):
    Matrix(packed[0]).check(condition)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("condition", CONDITIONS)
def test_no_bit_changes_in_floats(tmp_path, condition):
    save_gpt_oss(tmp_path)
    Matrix(tmp_path).check(condition)


@pytest.mark.native
@pytest.mark.parametrize("kind", [slow("floats"), "mxfp4"])
def test_it_drafts_for_itself(tmp_path, kind):
    SAVERS[kind](tmp_path)
    assert_drafts_for_itself(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "billions"), [({"num_hidden_layers": 24, "num_local_experts": 32}, 20.91), ({}, 116.83)]
)
def test_the_published_sizes(config, billions):
    found, expected = families.parameter_counts("gpt_oss", **config)
    assert found == expected == pytest.approx(billions * 1e9, rel=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"swiglu_limit": 10.0},
        {"swiglu_alpha": 1.0},
        {"hidden_act": "gelu"},
        {"num_experts_per_tok": 9},
        {"layer_types": ["linear_attention"] * 2},
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(packed, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        start(packed[0], hf_overrides=change)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"intermediate_size": 64}, "gate_up_proj_blocks.* has the shape"), ({"quantization_config": None}, "lacks")],
)
def test_blocks_that_do_not_fit_the_config_are_refused(packed, change, message):
    with pytest.raises(ValueError, match=message):
        start(packed[0], hf_overrides=change)


def test_weights_in_openais_own_layout_are_named(packed, tmp_path):
    shutil.copy(packed[0] / "config.json", tmp_path)
    save_file({"block.0.attn.qkv.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="original/"):
        start(tmp_path)


@pytest.mark.slow
def test_a_classifier(tmp_path):
    model = save_gpt_oss(tmp_path, auto=transformers.AutoModelForSequenceClassification)
    (result,) = start(tmp_path).classify({"prompt_token_ids": families.IDS}, use_tqdm=False)
    expected = model(torch.tensor([families.IDS])).logits[0].softmax(0)
    assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)
