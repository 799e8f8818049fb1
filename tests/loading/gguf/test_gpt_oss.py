"""gpt-oss in GGUF, against Transformers and llama.cpp."""

import gguf
import pytest
import torch

from tests.support import families, llama_cpp
from tests.support.gguf_files import TYPE, note_blocks, settings_of, write
from tests.support.quantised import save_gpt_oss, save_mxfp4

SETTINGS = {
    **{"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 96},
    **{"attention.sliding_window": families.WINDOW, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0},
    "rope.scaling.original_context_length": 4096,
}
"""As in the first published files, with no key for YaRN's truncation."""
TRUNCATED = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": True}
"""llama.cpp truncates whatever the file says."""


def split_experts(model):
    """Its parameters, with each stack as `[experts, outputs, inputs]`, and gate and up apart."""
    for name, values in model.named_parameters():
        stem, is_stacked, rest = name.partition("experts.")
        if not is_stacked:
            yield name + ".weight" * name.endswith("sinks"), values
            continue
        values, role = (values, "bias") if rest.endswith("bias") else (values.mT, "weight")
        parts = {"down": values} if "down" in rest else {"gate": values[:, ::2], "up": values[:, 1::2]}
        for part, own in parts.items():
            yield f"{stem}experts.{part}_proj.{role}", own


def test_it_equals_the_reference_and_keeps_its_blocks(tmp_path, monkeypatch, on_threads):
    model, names, tensors = save_gpt_oss(tmp_path), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, 2), {}
    for name, values in split_experts(model):
        kind = {3: TYPE.MXFP4, 2: TYPE.Q8_0}[values.dim()] if "proj.weight" in name else TYPE.F32
        data = gguf.quantize(values.contiguous().numpy(), kind)
        values.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = data, kind
    path = write(tmp_path / "model.gguf", settings_of(model, "gpt-oss", SETTINGS), tensors)
    kept = note_blocks(monkeypatch)
    families.assert_equals_reference(llm := families.start(path), model)
    assert kept.count(False) == 2  # the embeddings and the LM head
    families.assert_is_split(path, model)
    families.assert_takes_an_adapter(llm, model, tmp_path, r".*_attn\.\w_proj")


@pytest.mark.slow
def test_llama_cpp_agrees_on_a_checkpoint_in_bfloat16(tmp_path):
    model = save_gpt_oss(tmp_path, rope_parameters=dict(TRUNCATED))
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    model.save_pretrained(tmp_path, state_dict={name: own.bfloat16() for name, own in model.state_dict().items()})
    path = llama_cpp.convert(tmp_path, tmp_path / "gguf/model.gguf", pre="gpt-4o")
    llama_cpp.assert_all_agree(tmp_path, path, model)
    llama_cpp.assert_agrees_when_quantised(path, "MXFP4_MOE")


@pytest.mark.slow
def test_llama_cpp_agrees_on_a_checkpoint_in_mxfp4(tmp_path):
    """It rounds the activations that meet blocks, so it is given their values in F32."""
    model = save_mxfp4(tmp_path, rope_parameters=dict(TRUNCATED))
    path = llama_cpp.convert(tmp_path, tmp_path / "gguf/model.gguf", pre="gpt-4o")
    assert TYPE.MXFP4 in {tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
    found = {"safetensors": llama_cpp.own_logprobs(tmp_path), "GGUF": llama_cpp.own_logprobs(path)}
    found["llama.cpp"] = llama_cpp.logits(llama_cpp.quantise(path, "F32"), families.IDS)
    llama_cpp.assert_within(found, model(torch.tensor([families.IDS])).logits[0], 1e-4)
