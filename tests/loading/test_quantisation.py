"""Rounding while loading, and checkpoints that are already quantised."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spanwise.kernels.formats import rounding
from spanwise.kernels.formats.integer_layout import IntegerLayout
from spanwise.kernels.formats.rounding import InputHints
from spanwise.kernels.formats.selection import format_for
from spanwise.kernels.selection import select_kernels
from spanwise.utils import machine
from tests.models.test_vision import GLM, asking
from tests.support import families, qwen_vl, tiny
from tests.support.kernels import OnTensors, lazy
from tests.support.tiny import greedy, load, prompt_scores, random_ids, reference_scores, run, seeded, trace

IDS = random_ids(40)


def words(values, bits):
    """Packs each row into 32-bit words, the first value lowest."""
    padded = torch.nn.functional.pad(values.long(), (0, -values.shape[1] % (32 // bits)))
    return (padded.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()


def gptq(values, scales, zeros, groups, bits, shift=1):
    packed = {"qweight": words(values, bits).T, "qzeros": words((zeros.T - shift) % 2**bits, bits)}
    return packed | {"scales": scales.T, "g_idx": groups.int()}


def awq(values, scales, zeros, groups, bits):
    def shuffled(rows):
        padded = torch.nn.functional.pad(rows.T, (0, -len(rows) % 8))
        return words(padded.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": shuffled(values), "qzeros": shuffled(zeros), "scales": scales.T}


def packed(values, scales, zeros, groups, bits):
    return {"weight_packed": words(values, bits), "weight_scale": scales, "weight_zero_point": words(zeros.T, bits).T}


def plain(values, scales, zeros, groups, bits):
    return {"weight": (values - 128).to(torch.int8), "weight_scale": scales}


def compressed(layout, bits, size):
    weights = {"num_bits": bits, "type": "int", "strategy": "group" if size else "channel", "group_size": size}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": {"weights": weights}}}


SCHEMES = {
    "gptq": (gptq, 4, 32, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "gptq-reordered": (gptq, 4, 16, {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}),
    "gptq-v2": (
        lambda *own: gptq(*own, 0),
        8,
        None,
        {"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (awq, 4, 64, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
    "packed": (packed, 4, 32, compressed("pack-quantized", 4, 32)),
    "channels": (plain, 8, None, compressed("int-quantized", 8, None)),
}


def save_quantised(folder, scheme, model=None, kept="1.self_attn.k"):
    """Saves random integers for the projections whose names do not match `kept`. Gives the model of their values."""
    model, (write, bits, size, config) = model or tiny.save_model(folder), SCHEMES[scheme]
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if re.search(r"proj\w*\.weight", name) and not re.search(kept, name):
            groups = torch.arange(inputs := weight.shape[1]) // (size or inputs)
            groups = groups[torch.randperm(inputs)] if config.get("desc_act") else groups
            values, shape = torch.randint(2**bits, weight.shape), (len(weight), int(groups.max()) + 1)
            scales = (torch.rand(shape) / 2**bits).to(torch.bfloat16 if write is plain else torch.float16)
            zeros = torch.full(shape, 128) if write is plain else torch.randint(2**bits, shape)
            weight.copy_((values - zeros[:, groups]) * scales.float()[:, groups])
            del tensors[name]
            for key, tensor in write(values, scales, zeros, groups, bits).items():
                tensors[name.removesuffix("weight") + key] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors")
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": config}))
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_checkpoint_keeps_its_values(tmp_path, scheme):
    expected = reference_scores(save_quantised(tmp_path, scheme), IDS)
    exact, rough = (
        prompt_scores(run(load(tmp_path, skip_tokenizer_init=True, dtype=dtype), IDS, greedy(1, prompt_logprobs=0)))
        for dtype in ("float32", "auto")
    )
    assert exact == pytest.approx(expected, abs=5e-4)
    assert (torch.tensor(rough[1:]) - torch.tensor(expected[1:])).abs().mean() < 0.1


@pytest.mark.parametrize("scheme", ["gptq", pytest.param("awq", marks=pytest.mark.slow)])
def test_a_hybrid_whose_delta_net_is_partly_quantised(tmp_path, caplog, scheme):
    """Its scheme is in its text config, and a matrix that is fused with floats is widened."""
    model = save_quantised(tmp_path, scheme, qwen_vl.save(tmp_path, "qwen3_5"), r"visual|proj_[ab]|0.*proj_z")
    config = json.loads((tmp_path / "config.json").read_text())
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    families.edit_config(tmp_path, "quantization_config", text_config=text)
    assert families.scores(families.start(tmp_path)) == pytest.approx(reference_scores(model, families.IDS), abs=5e-4)
    assert "widen the int4 weights" in caplog.text


def test_an_older_gptq_checkpoint_names_its_scheme_in_another_file(tmp_path):
    model, config = save_quantised(tmp_path, "gptq"), json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    result = run(load(tmp_path, skip_tokenizer_init=True, quantization="gptq"), IDS, greedy(1, prompt_logprobs=0))
    assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS), abs=5e-4)
    for other in ("awq", "int4"):
        with pytest.raises(ValueError, match="already quantised by gptq"):
            load(tmp_path, skip_tokenizer_init=True, quantization=other)


@pytest.mark.parametrize("scheme", ["awq", "packed"])
def test_other_older_places_for_a_scheme(tmp_path, scheme):
    model = save_quantised(tmp_path, scheme)
    older = {"compression_config": SCHEMES[scheme][3]} if scheme == "packed" else {}
    families.edit_config(tmp_path, "quantization_config", **older)
    if scheme == "awq":
        (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}')
    result = run(load(tmp_path, skip_tokenizer_init=True), IDS, greedy(1, prompt_logprobs=0))
    assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS), abs=5e-4)


def test_gptq_packs_the_matrices_of_gpt2_as_it_does_any_other(tmp_path):
    model = families.save(tmp_path, "gpt2")
    tensors = load_file(path := tmp_path / "model.safetensors")
    for name, weight in model.named_parameters():
        if ".c_" in name and weight.dim() == 2:
            values, scales = torch.randint(16, weight.T.shape), (torch.rand(weight.shape[1], 1) / 50).half()
            weight.copy_(((values - 8) * scales.float()).T)
            del tensors[name]
            written = gptq(values, scales, torch.full(scales.shape, 8), torch.zeros(len(weight)), 4)
            tensors |= {name.removesuffix("weight") + key: own.contiguous() for key, own in written.items()}
    save_file(tensors, path)
    families.edit_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": -1})
    families.assert_equals_reference(families.start(tmp_path), model)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"group_size": 64, "bits": 4}, "quant_method"),
        ({"quant_method": "bitsandbytes"}, "'compressed-tensors', not 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "4, 8, not 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        (compressed("nvfp4-pack-quantized", 4, 16), "nvfp4-pack-quantized"),
        (compressed("pack-quantized", 4, 32) | {"transform_config": {"rotated": True}}, "transform_config"),
    ],
)
def test_other_schemes_are_refused_by_name(folder, config, named):
    with pytest.raises(ValueError, match=named):
        load(folder, hf_overrides={"quantization_config": config})


def rounded(bits, weights):
    on, parts = OnTensors(select_kernels(False)), lazy(weights)
    matrix = on.pack(format_for(parts, bits, on.kernels, InputHints()).encode(parts, on.kernels))
    return on.lookup(matrix, list(range(len(weights))))


@pytest.mark.parametrize(("kernels", "bits"), [("", 8), ("portable", 8), ("portable", 4)])
def test_a_quantised_tower_and_decoder_equal_a_checkpoint_of_their_rounded_weights(
    tmp_path, monkeypatch, kernels, bits
):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    for path in shutil.copytree(GLM, tmp_path, dirs_exist_ok=True).glob("*.safetensors"):
        tensors = load_file(path)
        for name, tensor in tensors.items():
            if tensor.dim() == 2 and "embedding" not in name:
                tensors[name] = rounded(8 if "output_layer" in name else bits, tensor).contiguous()
        save_file(tensors, path)
    params = greedy(1, prompt_logprobs=0)
    found, expected = (run(llm, asking(), params) for llm in (load(GLM, quantization=f"int{bits}"), load(tmp_path)))
    assert prompt_scores(found) == pytest.approx(prompt_scores(expected), abs=5e-4)


@pytest.mark.native
def test_the_rotations_of_int4_cancel(monkeypatch):
    """With 8 bits in place of 4, little but a wrong scale or rotation could move the scores."""
    monkeypatch.setattr(rounding, "IntegerLayout", lambda _: IntegerLayout("int8"))
    params = greedy(1, prompt_logprobs=0)
    exact, plain, rotated = (
        torch.tensor(list(filter(None, prompt_scores(run(load(GLM, quantization=kind), asking(), params)))))
        for kind in (None, "int8", "int4")
    )
    assert 0 < (rotated - exact).abs().mean() < 2 * (plain - exact).abs().mean()


@pytest.mark.native
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_results_do_not_depend_on_the_batch(kind):
    params, options = seeded(4, logprobs=2, hidden_states="all"), {"dtype": "auto", "quantization": kind}
    crowded = load(GLM, **options, max_num_batched_tokens=5).generate(["a b", asking(), "c"], params, use_tqdm=False)
    assert trace(crowded[1]) == trace(run(load(GLM, **options), asking(), params))


def test_a_model_too_large_is_refused_with_what_would_fit(folder, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 185_000)
    with pytest.raises(ValueError, match=r'for its weights.* available: quantization="int4" needs'):
        load(folder)
