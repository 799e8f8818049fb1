"""FP8 checkpoints, against Transformers on the exact values that their weights stand for."""

import copy
import functools
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.test_qwen3_5 import save_with_memory
from tests.support import families, tiny
from tests.support.families import assert_equals_reference, start
from tests.support.matrix import CONDITIONS, Matrix
from tests.support.quantised import (
    assert_drafts_for_itself,
    convert_to_fp8,
    packed_matrices,
    save_gpt_oss,
    save_mxfp4,
    weights_of,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BLOCK = (24, 64)  # every matrix has partial blocks at an edge
SIZES = {"head_dim": 32, "intermediate_size": 192}
EXPERTS = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}


def fp8(block=None, **fields):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block} | fields


def compressed(strategy, **weights):
    group = {"weights": {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


SCHEMES = {
    "blocks": (fp8(BLOCK), BLOCK),
    "bfloat16 scales": (fp8([128, 128]), (128, 128), "_scale_inv", torch.bfloat16),
    "powers of two": (fp8(BLOCK, scale_fmt="ue8m0"), BLOCK, "_scale_inv", torch.float8_e8m0fnu),
    "scalar": (fp8(activation_scheme="static"), (0, 0), "_scale", torch.float32, torch.squeeze),
    "channels": (fp8(), (1, 0), "_scale", torch.float16, torch.squeeze),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, 0), "_scale"),
    "compressed tensor": (compressed("tensor"), (0, 0), "_scale", torch.bfloat16, torch.flatten),
    "compressed channels": (compressed("channel"), (1, 0), "_scale", torch.bfloat16),
    "compressed blocks": (compressed("block", block_structure=BLOCK), BLOCK, "_scale"),
    "compressed groups": (compressed("group", group_size=32), (1, 32), "_scale", torch.uint8),
}
QUICK = ("blocks", "powers of two", "scalar", "compressed channels")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    families.save(folder := tmp_path_factory.mktemp("fp8"), "qwen3_moe", **EXPERTS)
    return folder, convert_to_fp8(folder, fp8(BLOCK), BLOCK)


@pytest.mark.parametrize("scheme", [own if own in QUICK else slow(own) for own in SCHEMES])
def test_each_scheme_keeps_its_values(tmp_path, scheme):
    """The matmul of queries, keys and values has one part that was not converted."""
    families.save(tmp_path, "llama", **SIZES)
    model = convert_to_fp8(tmp_path, *SCHEMES[scheme], kept=["1.self_attn.k_proj"])
    assert_equals_reference(start(tmp_path, quantization="fp8"), model)
    (down,) = packed_matrices(tmp_path, "0.mlp.down_proj")
    assert torch.equal(weights_of(down), model.model.layers[0].mlp.down_proj.weight)
    assert 8 * down.format.size <= 9 * down.count


@pytest.mark.slow
def test_compressed_tensors_may_mix_fp8_and_integers(tmp_path):
    families.save(tmp_path, "llama", **SIZES)
    config = compressed("channel") | {"format": "mixed-precision"}
    config["config_groups"]["group_1"] = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
    model = convert_to_fp8(tmp_path, config, (1, 0), "_scale", kept=["0.mlp.down_proj"])
    tensors, weights = load_file(path := tmp_path / "model.safetensors"), model.model.layers[0].mlp.down_proj.weight
    values, scales = torch.randint_like(weights, -128, 128).to(torch.int8), torch.rand(len(weights), 1) / 500
    weights.copy_(values * scales)
    name = "model.layers.0.mlp.down_proj.weight"
    save_file(tensors | {name: values, f"{name}_scale": scales}, path)
    assert_equals_reference(start(tmp_path), model)


@pytest.mark.slow
def test_a_stack_may_have_one_scale_for_each_gate_and_each_up(tmp_path):
    families.save(tmp_path, "qwen3_moe", original_format=False, **EXPERTS)
    model = convert_to_fp8(tmp_path, fp8(), (EXPERTS["moe_intermediate_size"], 0))
    assert_equals_reference(start(tmp_path), model)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_pytorch_is_not_imported(experts, tmp_path, kind):
    if kind == "mxfp4":
        save_mxfp4(tmp_path)
    script = (
        "import sys, spanwise;"
        "llm = spanwise.LLM(sys.argv[1], skip_tokenizer_init=True, max_model_len=64);"
        "llm.generate({'prompt_token_ids': [3, 4]});"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path if kind == "mxfp4" else experts[0]], check=True)


def test_transformers_reads_the_same_values_from_the_same_file(tmp_path):
    families.save(tmp_path, "llama", **SIZES)
    convert_to_fp8(tmp_path, fp8([32, 32]), (32, 32))
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings)
    assert_equals_reference(start(tmp_path), model.requires_grad_(False))


@pytest.mark.parametrize(
    ("family", "is_stacked"),
    [
        slow("qwen3_5_moe_text", False),
        ("qwen3_5_moe_text", True),
        slow("qwen3_5_text", False),
        slow("qwen3_next", False),
    ],
)
def test_hybrids_whose_matrices_are_cut_inside_blocks(tmp_path, on_threads, family, is_stacked):
    save_with_memory(tmp_path, family, save_original_format=not is_stacked)
    model = convert_to_fp8(tmp_path, fp8(BLOCK), BLOCK, kept=["in_proj_a", "in_proj_b"])
    assert_equals_reference(start(tmp_path), model)
    families.assert_is_split(tmp_path, model)


@pytest.mark.parametrize("scheme", ["bfloat16 scales", slow("compressed tensor")])
def test_a_stack_of_inputs_by_outputs_stays_packed(tmp_path, scheme):
    save_gpt_oss(tmp_path)
    model = convert_to_fp8(tmp_path, *SCHEMES[scheme])
    assert_equals_reference(start(tmp_path), model)
    assert {8 * own.format.size / own.count for own in packed_matrices(tmp_path, "experts")} == {8.25}


@pytest.mark.slow
def test_it_is_split_and_takes_an_adapter(experts, on_threads, tmp_path, caplog):
    """Each rank has a block and a half of an expert's inputs."""
    folder, model = experts
    families.assert_is_split(folder, model)
    assert "widen" not in caplog.text
    families.assert_takes_an_adapter(start(folder), copy.deepcopy(model), tmp_path, r".*_attn\.\w_proj")


@pytest.mark.native
def test_blocks_that_fit_no_group_are_widened_with_a_warning(tmp_path, caplog):
    families.save(tmp_path, "llama", **SIZES)
    model = convert_to_fp8(tmp_path, fp8([16, 40]), (16, 40))
    assert_equals_reference(start(tmp_path), model)
    assert "widen the FP8 weights" in caplog.text


def test_it_runs_on_the_portable_kernels(experts, on_threads, monkeypatch, caplog):
    monkeypatch.setenv("SPANWISE_KERNELS", "portable")
    assert_equals_reference(start(experts[0]), experts[1])
    families.assert_is_split(*experts)
    assert "widen" not in caplog.text


@pytest.mark.slow
def test_it_runs_on_the_fallback(tmp_path):
    families.save(tmp_path, "olmo2", **SIZES)
    model = convert_to_fp8(tmp_path, fp8(BLOCK), BLOCK)
    assert_equals_reference(start(tmp_path), model)


@pytest.mark.native
def test_bfloat16_rounds_activations_and_leaves_the_weights(experts):
    llm, expected = start(experts[0], dtype="bfloat16"), tiny.reference_scores(experts[1], families.IDS)
    assert (torch.tensor(families.scores(llm)[1:]) - torch.tensor(expected[1:])).abs().median() < 0.03
    (down,) = packed_matrices(experts[0], "0.self_attn.o_proj", dtype="bfloat16")
    assert torch.equal(weights_of(down), experts[1].model.layers[0].self_attn.o_proj.weight)


def test_it_can_be_rounded_to_integers(tmp_path):
    families.save(tmp_path, "llama", **SIZES)
    edited = {
        name: own.bfloat16() if "k_proj" in name else own
        for name, own in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(edited, tmp_path / "model.safetensors")
    model = convert_to_fp8(tmp_path, fp8(BLOCK), BLOCK, kept=["k_proj"])
    families.assert_int8_stays_close(tmp_path, model)
    assert {own.format.arithmetic for own in packed_matrices(tmp_path, "proj", quantization="int4")} == {"int4"}


@pytest.mark.native
def test_it_drafts_for_itself(experts):
    assert_drafts_for_itself(experts[0])


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("condition", CONDITIONS)
def test_no_bit_changes(experts, condition):
    Matrix(experts[0]).check(condition)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (fp8(BLOCK, fmt="e5m2"), "fmt"),
        (fp8([128]), "weight_block_size"),
        (fp8([128, 0]), "weight_block_size"),
        (fp8(BLOCK, kv_cache_scheme="static"), "kv_cache_scheme"),
        (fp8([128, 128]), "weight_scale_inv has the shape"),
        (compressed("group", num_bits=4, group_size=16), "num_bits"),
        (compressed("channel", symmetric=False), "symmetric"),
        (compressed("tensor_group"), "strategy"),
        (compressed("group", group_size=32, actorder="group"), "actorder"),
        (None, "is fp8_e4m3"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(experts, config, named):
    with pytest.raises(ValueError, match=named):
        start(experts[0], hf_overrides={"quantization_config": config})


def test_a_weight_without_its_scale_is_refused(experts, tmp_path):
    tensors = load_file(experts[0] / "model.safetensors")
    del tensors[lost := "model.layers.1.self_attn.o_proj.weight_scale_inv"]
    save_file(tensors, shutil.copytree(experts[0], tmp_path, dirs_exist_ok=True) / "model.safetensors")
    with pytest.raises(ValueError, match=f"lacks the tensor {lost}"):
        start(tmp_path)
