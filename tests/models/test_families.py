"""The native decoders against Transformers."""

import re

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from spanwise import LLM
from tests.support.families import (
    IDS,
    WINDOW,
    assert_equals_reference,
    assert_int8_stays_close,
    assert_takes_an_adapter,
    edit_config,
    save,
    scores,
    start,
)
from tests.support.tiny import greedy, prompt_scores, reference_greedy, reference_scores, run, tokens, trace

SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA = {"head_dim": 20, "sliding_window": WINDOW, "query_pre_attn_scalar": 24, "sliding_window_pattern": 2}
LINEAR = {"rope_type": "linear", "factor": 8.0}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.4, 1.8, 2.0], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8}
FAMILIES = {
    "llama": {},
    "qwen2": SLIDING | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 24, "attention_bias": True},
    "qwen3_moe": SLIDING | EXPERTS | {"moe_intermediate_size": 40, "mlp_only_layers": [1], "num_hidden_layers": 3},
    "mistral": {"sliding_window": WINDOW, "head_dim": 20},
    "mixtral": EXPERTS,
    "gemma3_text": GEMMA | {"rope_scaling": LINEAR},
    "phi3": {"sliding_window": WINDOW, "partial_rotary_factor": 0.75},
    "lfm2": LFM2 | {"conv_bias": True, "conv_L_cache": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_the_reference(tmp_path, family):
    model = save(tmp_path, family, **FAMILIES[family])
    llm = start(tmp_path, model_impl="spanwise")
    assert_equals_reference(llm, model)
    assert_int8_stays_close(tmp_path, model)
    targets = ["q_proj", "v_proj", "o_proj"] if "num_local_experts" in FAMILIES[family] else "all-linear"
    assert_takes_an_adapter(llm, model, tmp_path, targets)


@pytest.mark.native
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text"])
def test_results_do_not_depend_on_the_batch(tmp_path, family):
    save(tmp_path, family, **FAMILIES[family])
    params = greedy(4, prompt_logprobs=0, logprobs=2)
    prompts = [{"prompt_token_ids": ids} for ids in (IDS[::-2], IDS)]
    together = start(tmp_path, max_num_batched_tokens=7).generate(prompts, params, use_tqdm=False)
    assert trace(together[1]) == trace(run(start(tmp_path, max_num_batched_tokens=64), IDS, params))


@pytest.mark.parametrize(
    ("family", "config", "removed", "changes"),
    [
        ("qwen2", {"rope_theta": 500.0}, [], {"rope_theta": 500, "sliding_window": WINDOW, "max_window_layers": 0}),
        ("qwen2", FAMILIES["qwen2"], [], {}),
        ("qwen3", {}, ["head_dim"], {}),
        ("mistral", {"sliding_window": None}, ["head_dim", "architectures"], {}),
        ("mixtral", {}, ["rms_norm_eps", "sliding_window", *EXPERTS], {}),
        (
            "qwen3_moe",
            EXPERTS | {"moe_intermediate_size": 40, "decoder_sparse_step": 2, "norm_topk_prob": True},
            ["num_local_experts"],
            {"num_experts": 5},
        ),
        (
            "gemma3_text",
            FAMILIES["gemma3_text"],
            ["tie_word_embeddings", "hidden_activation"],
            {"rope_scaling": LINEAR, "sliding_window_pattern": 2},
        ),
    ],
)
def test_the_older_layout_of_a_config_and_its_defaults(tmp_path, family, config, removed, changes):
    model = save(tmp_path, family, **config)
    edit_config(tmp_path, "rope_parameters", "layer_types", *removed, **changes)
    assert_equals_reference(start(tmp_path, model_impl="spanwise"), model)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts(tmp_path, family):
    model = save(tmp_path, family, original_format=False, **FAMILIES[family])
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_equals_reference(start(tmp_path), model)


@pytest.mark.parametrize(
    "scaling",
    [
        {"factor": 4.0, "original_max_position_embeddings": 300},
        {"factor": 4.0, "beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 0.5, "mscale_all_dim": 2.0},
        {"factor": 2.0, "attention_factor": 0.8},
    ],
)
def test_yarn(tmp_path, scaling):
    model = save(tmp_path, "qwen2", rope_parameters={"rope_type": "yarn", "rope_theta": 500.0} | scaling)
    assert_equals_reference(start(tmp_path, max_model_len=1200), model)


@pytest.mark.parametrize("older", [False, True])
def test_longrope_follows_max_model_len(tmp_path, older):
    config = {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.75}
    model = save(tmp_path, "phi3", rope_parameters={"rope_type": "longrope"} | FACTORS, **config)
    if older:
        edit_config(tmp_path, "rope_parameters", rope_scaling={"type": "su"} | FACTORS, **config)
    assert_equals_reference(start(tmp_path, max_model_len=64), model)
    short = start(tmp_path)
    result = run(short, IDS[:30], greedy(0, prompt_logprobs=0))
    assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS[:30]), abs=5e-4)
    with pytest.raises(ValueError, match="32"):
        scores(short)


def test_dynamic_scaling_follows_max_model_len(tmp_path):
    model = save(tmp_path, "llama", max_position_embeddings=24, rope_parameters={"rope_type": "dynamic", "factor": 3.0})
    result = run(start(tmp_path), IDS[:20], greedy(0, prompt_logprobs=0))
    assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS[:20]), abs=5e-4)
    expected = reference_scores(model, (IDS * 2)[:60])[: len(IDS)]
    assert scores(start(tmp_path, max_model_len=60)) == pytest.approx(expected, abs=5e-4)


def test_internlm(tmp_path):
    model = save(tmp_path, "llama", attention_bias=True, num_key_value_heads=6, rope_theta=500.0)
    own = {"architectures": ["InternLMForCausalLM"], "bias": True, "rotary": {"base": 500, "type": "dynamic"}}
    edit_config(tmp_path, "attention_bias", "rope_parameters", "num_key_value_heads", "head_dim", **own)
    (tmp_path / "model.safetensors").unlink()
    unused = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    torch.save(model.state_dict() | unused, tmp_path / "pytorch_model-00001-of-00001.bin")
    assert_equals_reference(start(tmp_path), model)


@pytest.mark.parametrize("bias", [False, True])
def test_internlm2(tmp_path, bias):
    model = save(tmp_path, "llama", attention_bias=bias)
    edit_config(tmp_path, "attention_bias", architectures=["InternLM2ForCausalLM"], bias=bias)
    names = {"embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
    names |= {"post_attention_layernorm": "ffn_norm", "self_attn": "attention", "o_proj": "wo", "mlp": "feed_forward"}
    names |= {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", "q_proj": "wqkv"}
    tensors, saved = model.state_dict(), {}
    for name, tensor in tensors.items():
        if "q_proj" in name:
            parts = [tensors[name.replace("q_proj", f"{kind}_proj")].chunk(2) for kind in "qkv"]
            tensor = torch.cat([part[group] for group in range(2) for part in parts])
        if not re.search("[kv]_proj", name):
            saved[".".join(names.get(word, word) for word in name.split("."))] = tensor
    save_file(saved, tmp_path / "model.safetensors")
    assert_equals_reference(start(tmp_path), model)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3", "gpt2"])
def test_classifiers_and_bare_models(tmp_path, family):
    prompt, ids = {"prompt_token_ids": IDS}, torch.tensor([IDS])
    model = save(tmp_path, family, transformers.AutoModelForSequenceClassification, num_labels=3, **FAMILIES[family])
    (result,) = start(tmp_path).classify(prompt, use_tqdm=False)
    assert result.outputs.probs == pytest.approx(model(ids).logits[0].softmax(0).tolist(), abs=1e-4)
    model = save(tmp_path, family, transformers.AutoModel, **FAMILIES[family])
    (result,) = start(tmp_path).embed(prompt, use_tqdm=False)
    last = model(ids).last_hidden_state[0, -1]
    assert_close(torch.tensor(result.outputs.embedding), last / last.norm(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("stem", "changes", "named"),
    [
        ("Llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Llama", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 2, "alpha": 1000}}, "alpha"),
        ("Qwen2", {"is_causal": False}, "is_causal"),
        ("Qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("Mistral", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("Mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("Gemma3", {"final_logit_softcapping": -30}, "final_logit_softcapping"),
        ("Gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        ("GPT2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(folder, stem, changes, named):
    with pytest.raises(ValueError, match=named):
        start(folder, hf_overrides={"architectures": [f"{stem}ForCausalLM"]} | changes)


def test_the_real_gpt2(tmp_path):
    files = ["config.json", "model.safetensors", "vocab.json", "merges.txt", "tokenizer_config.json"]
    source = snapshot_download("openai-community/gpt2", allow_patterns=files)
    for name in files:
        (tmp_path / name).symlink_to(f"{source}/{name}")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    text = "The keeper's  太阳<|endoftext|>Paris is the capital of"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode(text)
    with LLM(tmp_path, dtype="float32") as llm:
        result = run(llm, text, greedy(2, prompt_logprobs=0))
        assert llm.get_tokenizer().eos_token_id == 50256
    assert result.prompt_token_ids == ids
    assert prompt_scores(result) == pytest.approx(reference_scores(model, ids), abs=1e-3)
    assert tokens(result) == reference_greedy(model, ids, 2)
    assert result.outputs[0].text == tokenizer.decode(tokens(result))
