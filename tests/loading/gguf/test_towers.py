"""Each kind of mmproj file, against Transformers and against llama.cpp's libmtmd."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.models.test_gemma_images import STATES, WIDE, Checkpoint
from tests.models.test_vision import SMOL, noise
from tests.support import families, gemma, gguf_files, llama_cpp, qwen_vl, tiny
from tests.support.adapters import save_trained
from tests.support.gguf_files import settings_of, tensors_of, vocabulary_of, write, write_mmproj
from tests.support.tiny import greedy, load, run, trace

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
QUESTION = "Look:\n{}\nWhat does the keeper see?"


def convert_qwen(folder):
    model = qwen_vl.save(folder / "source", "qwen3_vl")
    own = {"rope.dimension_sections": [*qwen_vl.ROTARY["mrope_section"], 0], "n_deepstack_layers": 2}
    metadata = settings_of(model, "qwen3vl", own) | vocabulary_of(model.tokenizer)
    tower = {name: qwen_vl.PROCESSOR[name] for name in ("image_mean", "image_std")}
    tower |= {"is_deepstack_layers": [True, False, True], "image_min_pixels": 256, "image_max_pixels": 4096}
    write_mmproj(folder / "mmproj-F32.gguf", model, "qwen3vl_merger", tower)
    return write(folder / "tiny.gguf", metadata, tensors_of(model, "qwen3vl")), model


def assert_qwen_sees(llm, model):
    text, image = QUESTION.format(qwen_vl.PLACEHOLDER), noise(100, 70)
    result = run(llm, {"prompt": text, "multi_modal_data": {"image": image}}, greedy(0, hidden_states="all"))
    expected = model.model(**qwen_vl.reference_inputs(model, model.tokenizer.encode(text), [image]))
    assert_close(result.outputs[0].hidden_states, expected.last_hidden_state[0], atol=5e-4, rtol=5e-4)


def test_qwens_tower_on_ranks_in_another_folder(tmp_path, on_threads, monkeypatch):
    path, model = convert_qwen(tmp_path)
    assert_qwen_sees(load(path), model)
    (tmp_path / "mmproj-F32.gguf").rename(tmp_path / "source/eyes")
    monkeypatch.chdir(tmp_path / "source")
    with load(path, mmproj="eyes", tensor_parallel_size=2) as llm:
        assert_qwen_sees(llm, model)


@pytest.mark.slow
def test_an_adapter_that_replaces_tensors_finds_both_files_again(tmp_path, monkeypatch):
    path, model = convert_qwen(tmp_path)
    monkeypatch.chdir(tmp_path)
    llm = load(path.name, mmproj="mmproj-F32.gguf")
    monkeypatch.chdir(tmp_path / "source")
    tuned = {"target_modules": ["q_proj", "qkv"], "modules_to_save": ["input_layernorm"]}
    adapter, _ = save_trained(model, tmp_path / "adapter", **tuned)
    prompt = {"prompt": QUESTION.format(qwen_vl.PLACEHOLDER), "multi_modal_data": {"image": WIDE}}
    found, expected = (run(own, prompt, STATES, lora_request=adapter) for own in (llm, load(tmp_path / "source")))
    assert_close(found.outputs[0].hidden_states, expected.outputs[0].hidden_states)
    assert trace(found) != trace(run(llm, prompt, STATES))


@pytest.mark.parametrize("swapped", [False, slow(True)])
def test_gemma_3s_tower(tmp_path, monkeypatch, swapped):
    """The first files had the names of the MLP's matrices swapped."""
    monkeypatch.setitem(gemma.GEMMA3, "query_pre_attn_scalar", gemma.GEMMA3["head_dim"])
    own = Checkpoint(tmp_path / "source", "gemma3")
    names = {"fc1": "ffn_down", "fc2": "ffn_up"} if swapped else {}
    tensors = {
        f"v.blk.{at}.{names[module]}.{role}": values.numpy()
        for at, layer in enumerate(own.model.model.vision_tower.encoder.layers)
        for module in names
        for role, values in getattr(layer.mlp, module).named_parameters()
    }
    write_mmproj(tmp_path / "mmproj-F32.gguf", own.model, "gemma3", {"projector.scale_factor": 2}, tensors)
    text = {"attention.sliding_window": families.WINDOW, "attention.sliding_window_pattern": 2}
    path = write(tmp_path / "tiny.gguf", settings_of(own.model, "gemma3", text), tensors_of(own.model, "gemma3"))
    own.check(load(path, tokenizer=str(own.folder)), [WIDE])


@pytest.mark.parametrize("size", ["E2B", slow("26B")])
def test_gemma_4s_tower(tmp_path, size):
    own = Checkpoint(tmp_path / "source", size)
    audio = dict.fromkeys(("a.blk.0.attn_q.weight", "mm.a.input_projection.weight"), np.ones(4, np.float32))
    write_mmproj(tmp_path / "mmproj-F32.gguf", own.model, "gemma4v", {}, audio)
    path = write(tmp_path / "tiny.gguf", *gguf_files.gemma4_of(own.model))
    own.check(load(path, tokenizer=str(own.folder)), [WIDE], max_soft_tokens=70)


def assert_all_see_alike(folder, mark, image, tolerance, *flags, options=None, max_tokens=-1):
    """Spanwise on a checkpoint and on its conversion, and llama.cpp, in F32 and then with both files quantised."""
    path = llama_cpp.convert(folder, folder / "gguf/tiny.gguf", *flags)
    mmproj = llama_cpp.convert(folder, folder / "gguf/mmproj-F32.gguf", "--mmproj")
    prompt = {"prompt": QUESTION.format(mark), "multi_modal_data": {"image": image}, "mm_processor_kwargs": options}
    ids = run(load(folder), prompt, greedy(1)).prompt_token_ids
    before, after = ids[: ids.index(None) - 1], ids[len(ids) - ids[::-1].index(None) + 1 :]  # less the two markers

    def own(model, **more):
        found = llama_cpp.own_logprobs(model, prompt, skip_tokenizer_init=False, tokenizer=str(folder), **more)
        return found[-len(after) :]

    def peer(model, tower=mmproj):
        return llama_cpp.logits_after_image(model, tower, before, image, after, max_tokens)

    expected = own(folder)
    llama_cpp.assert_within({"GGUF": own(path)}, expected, 1e-4)
    llama_cpp.assert_within({"llama.cpp": peer(path)}, expected, tolerance)
    small = llama_cpp.quantise(path, "Q4_K_M")
    llama_cpp.assert_within({"Q4_K_M": own(small)}, peer(llama_cpp.quantise(small, "F32")), tolerance)
    tower = llama_cpp.convert(folder, folder / "gguf/mmproj-Q8_0.gguf", "--mmproj", kind="q8_0")
    assert 1e-4 < (own(path, mmproj=tower) - expected).abs().median() < 0.05
    prompt["multi_modal_data"] = {"image": image.rotate(180)}
    assert (own(path) - expected).abs().max() > 5 * tolerance


@pytest.mark.slow
@pytest.mark.parametrize("family", qwen_vl.FAMILIES)
def test_qwen_against_llama_cpp(tmp_path, monkeypatch, family):
    """With sections that are less even, llama.cpp gives the last pairs a fourth axis."""
    monkeypatch.setitem(qwen_vl.ROTARY, "mrope_section", [3, 3, 2])
    qwen_vl.save(tmp_path, family)
    if family == "qwen3_vl_moe":  # the converter takes the published stacks only
        qwen_vl.edit_tensors(tmp_path, lambda name, own: own.mT if ".experts." in name else own)
    flags = ["--no-mtp"] if "5" in family else []
    assert_all_see_alike(tmp_path, qwen_vl.PLACEHOLDER, noise(56, 40), 1e-2, *flags, options={"min_pixels": 64})


@pytest.mark.slow
@pytest.mark.parametrize("size", ["E2B", "26B", "12B"])
def test_gemma_4_against_llama_cpp(tmp_path, monkeypatch, size):
    """llama.cpp keeps an image causal only at E2B's own width, and takes its per-layer embeddings from row 0."""
    if size == "E2B":
        layers = {"num_hidden_layers": 4, "layer_types": [gemma.SLIDING, gemma.FULL] * 2}
        published = {"hidden_size": 1536, "pad_token_id": 0, "initializer_range": 0.02}
        monkeypatch.setitem(gemma.TEXTS, size, gemma.TEXTS[size] | layers | published)
    widths = dict.fromkeys(("mm_embed_dim", "output_proj_dims") if size == "12B" else ("hidden_size",), 32)  # a block
    monkeypatch.setitem(gemma.VISIONS, size, gemma.VISIONS[size] | widths | {"num_key_value_heads": 4})
    gemma.save_with_images(tmp_path, size)
    llama_cpp.save_gemma_tokenizer(tmp_path, gemma.MARKS["gemma4"].values())
    if size == "12B":  # llama.cpp needs its audio too
        audio = {"model.embed_audio.embedding_projection.weight": torch.ones(96, 8)}
        save_file(load_file(path := tmp_path / "model.safetensors") | audio, path)
        families.edit_config(tmp_path, audio_config={"audio_embed_dim": 8})
    assert_all_see_alike(tmp_path, "<|image|>", noise(60, 42), 1e-2, options={"max_soft_tokens": 70}, max_tokens=70)


@pytest.mark.slow
def test_gemma_3_against_llama_cpp(tmp_path, monkeypatch):
    """The converter takes only the published names, and always rounds the projection to float16."""
    text = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": gemma.GEMMA3["head_dim"]}
    monkeypatch.setattr(gemma, "GEMMA3", gemma.GEMMA3 | text | {"sliding_window": 30})
    monkeypatch.setitem(gemma.VISIONS, "gemma3", gemma.VISIONS["gemma3"] | {"hidden_size": 32})
    _, tokenizer = gemma.save_with_images(tmp_path, "gemma3")
    tokenizer.add_tokens([f"<unused{id}>" for id in range(len(tokenizer), tiny.VOCABULARY)])
    tokenizer.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors = {name: own.half().float() if "input_projection" in name else own for name, own in tensors.items()}
    save_file({name.replace("vision_tower.", "vision_tower.vision_model."): tensors[name] for name in tensors}, path)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_seq_length": 25}))
    assert_all_see_alike(tmp_path, "<start_of_image>", noise(20, 20), 1e-2)


@pytest.mark.slow
def test_the_real_smolvlm(tmp_path):
    """Both files hold its bfloat16 weights exactly."""
    llama_cpp.source()  # which skips before anything is loaded
    expected = load(SMOL, kv_cache_memory_bytes=1 << 27)
    folder = Path(snapshot_download(SMOL, ignore_patterns=["onnx/*"]))
    path = llama_cpp.convert(folder, tmp_path / "SmolVLM-BF16.gguf", kind="bf16", pre="smollm")
    llama_cpp.convert(folder, tmp_path / "mmproj-SmolVLM-BF16.gguf", "--mmproj", kind="bf16")
    messages = [{"role": "user", "content": [{"type": "image", "image": WIDE}, {"type": "text", "text": "What?"}]}]
    options = {"use_tqdm": False, "mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
    first, second = (
        own.chat(messages, STATES, **options)[0] for own in (expected, load(path, kv_cache_memory_bytes=1 << 27))
    )
    assert second.prompt_token_ids == first.prompt_token_ids
    assert torch.equal(second.outputs[0].hidden_states, first.outputs[0].hidden_states)
