"""What a GGUF file supplies beside its weights, what overrides that, and what is refused."""

import json
import logging
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

from spanwise import SamplingParams
from spanwise.core.errors import CheckpointError
from tests.support import serving, tiny
from tests.support.families import IDS, scores, start
from tests.support.gguf_files import TYPE, settings_of, tensors_of, vocabulary_of, write
from tests.support.tiny import EOS, STORY, greedy, load, reference_greedy, reference_scores, run, script, tokens

MESSAGES = [{"role": "user", "content": "Hello"}]
SAMPLING = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}


def chat_prompt(llm, **options):
    return llm.get_tokenizer().decode(llm.chat(MESSAGES, greedy(1), use_tqdm=False, **options)[0].prompt_token_ids)


def test_it_behaves_as_the_checkpoint_that_it_came_from(file, llm):
    def results(engine):
        guided = SamplingParams(seed=1, max_tokens=12, structured_outputs={"regex": "[a-z太]{3}"})
        (chat,) = engine.chat(MESSAGES, greedy(), use_tqdm=False)
        own = chat, run(engine, STORY + "太阳", greedy()), run(engine, "a", guided)
        return [(result.prompt_token_ids, tokens(result), result.outputs[0].text) for result in own]

    assert results(own := load(file)) == results(llm)
    assert own.get_tokenizer().get_vocab() == llm.get_tokenizer().get_vocab()


def test_chat_templates_by_name_and_their_overrides(variant, folder):
    named = {
        f"tokenizer.chat_template{ending}": text for ending, text in {"": "a", ".tool_use": "b", ".rag": "c"}.items()
    }
    llm = load(path := variant(named | {"tokenizer.chat_templates": ["tool_use", "rag"]}))
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert [chat_prompt(llm, **own) for own in ({}, {"tools": tools})] == ["a", "b"]
    assert llm.get_tokenizer().apply_chat_template(MESSAGES, chat_template="rag", tokenize=False) == "c"
    assert chat_prompt(load(path, chat_template="{{ 'd' }}")) == "d"
    assert chat_prompt(load(path, tokenizer=str(folder))) == "<s>[user] Hello</s>[assistant] "
    assert chat_prompt(load(folder, tokenizer=str(path))) == "a"


@pytest.mark.native
@pytest.mark.parametrize(
    ("kernels", "kind", "said"),
    [
        ("", "Q4_K", None),
        ("", "Q2_K", "widen the Q2_K weights .* they take 0.3 MiB in place of 0.154 MiB"),
        ("portable", "Q4_K", "portable kernels widen the Q4_K weights .* they take 0.352 MiB in place of 0.264 MiB"),
    ],
)
def test_a_line_says_what_widened_weights_cost(tmp_path, monkeypatch, caplog, kernels, kind, said):
    model = tiny.save_model(tmp_path, hidden_size=256, num_attention_heads=4, vocab_size=1920, tie_word_embeddings=True)
    table = np.zeros((1920, gguf.GGML_QUANT_SIZES[TYPE[kind]][1]), np.uint8), TYPE[kind]
    tensors = tensors_of(model, "llama") | {"token_embd.weight": table}
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    load(write(tmp_path / "model.gguf", settings_of(model, "llama"), tensors), skip_tokenizer_init=True)
    assert re.search(said, caplog.text) if said else "widen" not in caplog.text.replace(str(tmp_path), "")


def test_sampling_defaults_and_their_overrides(variant, caplog):
    path = variant(SAMPLING | {"general.sampling.mirostat": 2})

    def defaults(**options):
        params = load(path, **options).get_default_sampling_params()
        return params.temperature, params.top_k, params.repetition_penalty

    with caplog.at_level(logging.WARNING):
        assert defaults() == (0.7, 20, 1.1)
    assert "'general.sampling.mirostat', which sampling does not apply" in caplog.text
    assert defaults(override_generation_config={"top_k": 3}) == (0.7, 3, 1.1)
    assert defaults(generation_config="vllm") == (1, SamplingParams().top_k, 1)


def test_end_tokens_are_declared_or_known_by_their_text(variant, tokenizer):
    keys = vocabulary_of(tokenizer) | {"tokenizer.ggml.eot_token_id": 50}
    first = len(tokenizer)
    keys["tokenizer.ggml.tokens"][first : first + 3] = "<|im_end|>", "<|im_start|>", "<|eot_id|>"
    keys["tokenizer.ggml.token_type"][first : first + 3] = 3, 3, 1
    llm = load(variant(keys))

    def ends(token):
        return len(tokens(run(llm, "a", greedy(2, ignore_eos=False, logits_processors=[script([token, 9])])))) == 1

    assert list(map(ends, (EOS, 50, first, first + 1, first + 2))) == [True, True, True, False, False]


def test_overrides_of_the_config(variant, reference, caplog):
    path, expected = variant({"llama.rope.freq_base": 7.0}), pytest.approx(reference_scores(reference, IDS), abs=5e-4)
    assert scores(start(path)) != expected
    assert scores(start(path, hf_overrides={"rope_theta": 10000})) == expected
    assert scores(start(path, hf_overrides=lambda config: config.update({"rope_theta": 10000}))) == expected
    with caplog.at_level(logging.WARNING):
        start(path, hf_overrides={"num_hidden_layers": 1})
    assert "'blk.1.attn_q.weight'" in caplog.text
    assert scores(start(variant({"llama.logit_scale": 2.0}), hf_overrides={"unread_gguf_keys": None})) == expected
    assert scores(start(variant(), load_format="dummy")) != expected


def test_settings_that_change_nothing_are_accepted(variant, reference):
    keys = {"vocab_size": 330, "expert_count": 0, "rope.scaling.type": "none", "attention.clamp_kqv": 0.0}
    keys |= {"rope.scaling.attn_factor": 1.0, "feed_forward_length": [100, 100], "attention.causal": True}
    found = scores(start(variant({f"llama.{key}": value for key, value in keys.items()})))
    assert found == pytest.approx(reference_scores(reference, IDS), abs=5e-4)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba\x1b[0m"}, r"'mamba\\x1b\[0m'.*llama, qwen2"),
        ({"general.architecture": "clip"}, "multimodal projector, not a model"),
        ({"general.type": "adapter"}, "an adapter, not a model"),
        ({"llama.block_count": None}, "llama.block_count must be an integer"),
        ({"llama.block_count": 2**30}, "llama.block_count must be an integer from 1 to 21"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2"),
        ({"llama.block_count": 1}, "'blk.1.attn_q.weight'.* and 5 more, which its family does not use"),
        ({"llama.attention.key_length": 2**30}, "key_length must be an integer from 1 to 330"),
        ({"llama.attention.value_length": 6}, "value_length must be 12, not 6"),
        ({"llama.attention.head_count_kv": [2, 3]}, "head_count_kv must be"),
        ({"llama.attention.head_count_kv": 3}, r"attn_k.weight .* \[24, 72\], and its settings imply \[36, 72\]"),
        ({"llama.attention.causal": False}, "attention.causal must be"),
        ({"llama.feed_forward_length": [100, 50]}, "feed_forward_length must be"),
        ({"llama.rope.dimension_count": 6}, "cannot rotate that part of a head"),
        ({"llama.rope.scaling.type": "spiral"}, "'yarn', 'longrope', not 'spiral'"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.freq_base": 1.0}, "rope_theta must be"),
        ({"llama.pooling_type": 9}, "pooling_type must be"),
        ({"llama.final_logit_softcapping": 30.0}, "'llama.final_logit_softcapping', which is not supported"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "'llama.rope.scaling.attn_factor', which is not supported"),
        ({"prism.hadamard.block_size": 64}, "prism.hadamard"),
        ({"general.sampling.top_p": 3.0}, "top_p must be"),
        ({"tokenizer.ggml.eos_token_id": 330}, "eos_token_id must be an integer from 0 to 329"),
        ({"tokenizer.ggml.token_type": [1]}, "one for each token"),
        ({"tokenizer.ggml.pre": "viking"}, "splitting pattern.*'qwen2'.*not 'viking'.*tokenizer="),
        ({"tokenizer.ggml.pre": None}, "splitting pattern.*not None"),
        ({"tokenizer.ggml.model": "rwkv"}, "'bert', not 'rwkv'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "tokenizer in .* is damaged"),
        ({"tokenizer.ggml.tokens": ["a"] * 330}, "'a' twice"),
        ({"tokenizer.chat_template": 5}, "must be a string"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused_before_any_matrix_is_read(variant, metadata, cause, monkeypatch):
    monkeypatch.setattr("spanwise.loading.loader.pack_all", None)
    with pytest.raises(CheckpointError, match=cause) as caught:
        load(variant(metadata))
    assert "variant.gguf" in str(caught.value)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"token_embd.weight": None}, "token_embd.weight is missing"),
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"blk.1.attn_sinks.weight": np.ones(6, np.float32)}, "'blk.1.attn_sinks.weight', which its family"),
        ({"rope_freqs.weight": np.zeros(6, np.float32)}, "divisors must be"),
        ({"rope_freqs.weight": np.ones((2, 3), np.float32)}, "short vector"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(variant, tensors, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(variant(tensors=tensors))


def test_options_that_do_not_fit_are_refused(file, folder, variant):
    blocks = gguf.quantize(np.ones((2, 32), np.float32), TYPE.Q8_0), TYPE.Q8_0
    for name, options, cause in [
        (variant(tensors={"output.weight": blocks}), {"quantization": "int4"}, "variant.gguf is already quantised"),
        (file, {"quantization": "awq"}, "tiny.gguf is a GGUF file"),
        (folder, {"quantization": "gguf"}, "not such a checkpoint"),
        (file, {"model_impl": "transformers"}, "fallback cannot run"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load(name, **options)


def test_a_tokenizer_that_is_refused_can_be_replaced_or_skipped(variant, folder, tokenizer):
    path = variant({"tokenizer.ggml.pre": "viking"})
    assert run(load(path, tokenizer=str(folder)), STORY, greedy(1)).prompt_token_ids == tokenizer.encode(STORY)
    assert len(tokens(run(start(path), IDS, greedy(2)))) == 2


@pytest.mark.parametrize("is_draft", [False, True])
def test_speculation_between_formats(file, folder, reference, is_draft):
    target, draft, load_format = (folder, file, "safetensors") if is_draft else (file, folder, "gguf")
    llm = load(target, load_format=load_format, speculative_config={"model": str(draft)})
    assert tokens(run(llm, IDS, greedy(12))) == reference_greedy(reference, IDS, 12)


@pytest.mark.native
def test_a_batch_runs_with_no_slow_import(file, tmp_path, tokenizer, reference):
    body = {"model": str(file), "prompt": STORY, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": "a", "method": "POST", "url": serving.COMPLETE, "body": body})
    )
    command = ["run-batch", file, "-i", tmp_path / "in", "-o", tmp_path / "out", "--dtype", "float32"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "spanwise", *command], check=True, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported & {"numpy", "torch", "transformers", "gguf", "sentencepiece"} == {"numpy"}
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["text"] == tokenizer.decode(reference_greedy(reference, tokenizer.encode(STORY), 3))
