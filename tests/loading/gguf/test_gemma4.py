"""Gemma 4's text model in GGUF, against Transformers and llama.cpp."""

import numpy as np
import pytest

from spanwise.core.errors import CheckpointError
from spanwise.loading.gguf.container import open_gguf
from spanwise.prompts.tokenizers.gguf import GgufTokenizer
from tests.support import families, llama_cpp, tiny
from tests.support.families import assert_equals_reference, start
from tests.support.gemma import save_text
from tests.support.gguf_files import TYPE, gemma4_of, note_blocks, vocabulary_of, write

WHOLE_BLOCKS = {
    "E2B": {"intermediate_size": 32, "hidden_size_per_layer_input": 32},
    "26B": {"intermediate_size": 32, "moe_intermediate_size": 32},
}


def convert(folder, size, fuse=(), settings=None, tensors=None):
    model = save_text(folder, size, **WHOLE_BLOCKS[size])
    metadata, stored = gemma4_of(model, lambda name: TYPE.Q4_0 if "embd" in name else TYPE.Q8_0, fuse)
    metadata |= {f"gemma4.{key}": value for key, value in (settings or {}).items()}
    return write(folder / "model.gguf", metadata, stored | (tensors or {})), model


@pytest.mark.parametrize(("size", "fuse"), [("E2B", []), ("26B", ["ffn_gate_up_exps"])])
def test_each_keeps_its_blocks(tmp_path, monkeypatch, size, fuse):
    """A layer that shares keys and values may still have matrices for them."""
    spare = {"blk.4.attn_k.weight": np.ones((64, 96), np.float32)} if size == "E2B" else None
    path, model = convert(tmp_path, size, fuse, tensors=spare)
    kept = note_blocks(monkeypatch)
    assert_equals_reference(start(path), model)
    assert set(kept) == {True}


@pytest.mark.parametrize(("architecture", "start_ids"), [("gemma4", [tiny.BOS]), ("llama", [])])
def test_a_text_starts_with_bos_whatever_the_file_says(tokenizer, architecture, start_ids):
    metadata = vocabulary_of(tokenizer) | {"general.architecture": architecture, "tokenizer.ggml.add_bos_token": False}
    assert GgufTokenizer("tiny.gguf", metadata).encode("") == start_ids


@pytest.mark.slow
@pytest.mark.parametrize("size", ["E2B", "26B"])
def test_each_splits_and_takes_an_adapter(tmp_path, on_threads, size):
    path, model = convert(tmp_path, size)
    families.assert_is_split(path, model)
    families.assert_takes_an_adapter(start(path), model, tmp_path, r".*\.\w*(proj|projection|gate)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"rope.dimension_count_swa": 8}, {}, "dimension_count_swa must be 16, not 8"),
        ({"rope.scaling.factor": 8.0}, {}, "'gemma4.rope.scaling.factor', which is not supported"),
        ({"attention.sliding_window_pattern": 6}, {}, "a list that ends with a global layer"),
        ({}, {"rope_freqs.weight": np.full(16, 2, np.float32)}, "16 divisors: ones, and then 1e30"),
    ],
)
def test_what_is_not_honoured_is_refused(tmp_path, settings, tensors, cause):
    with pytest.raises(CheckpointError, match=cause):
        start(convert(tmp_path, "26B", settings=settings, tensors=tensors)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "flags"), [("E2B", []), ("26B", []), ("26B", ["--fuse-qkv"])])
def test_against_llama_cpp(tmp_path, size, flags):
    """ggml's GELU goes through float16. llama.cpp shares the keys of the last two layers that have any."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    if size == "E2B":
        sizes |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes |= {"hidden_size_per_layer_input": 64} if size == "E2B" else {"moe_intermediate_size": 256}
    model = save_text(tmp_path, size, **sizes, vocab_size=tiny.VOCABULARY)
    llama_cpp.save_gemma_tokenizer(tmp_path)
    path = llama_cpp.convert(tmp_path, tmp_path / "gguf/model.gguf", *flags)
    llama_cpp.assert_all_agree(tmp_path, path, model, peer_tolerance=1e-2)
    small = llama_cpp.assert_agrees_when_quantised(path, tolerance=1e-2)
    assert size != "E2B" or open_gguf(small).tensors["per_layer_token_embd.weight"].type.name.endswith("_K")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4", "qwen35"])
def test_llama_cpps_cases_for_the_real_vocabularies(name):
    """llama.cpp leaves out the NFC that Qwen's own tokenizer applies."""
    file = open_gguf(path := llama_cpp.source() / f"models/ggml-vocab-{name}.gguf")
    tokenizer = GgufTokenizer(path, file.metadata | {"tokenizer.ggml.normalizer.nfc": False})
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), text
