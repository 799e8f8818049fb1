"""Each architecture in GGUF, against Transformers on the same values."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

from spanwise import LoRARequest
from tests.support.families import IDS, WINDOW, assert_equals_reference, assert_takes_an_adapter, save, scores, start
from tests.support.gguf_files import TYPE, note_blocks, settings_of, tensors_of, write
from tests.support.tiny import reference_scores

SIZES = {"intermediate_size": 128}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
ROUTING = {"expert_count": 5, "expert_used_count": 2}
SLIDING = {"attention.sliding_window": WINDOW}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.4, 1.8, 2.0], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
CASES = {  # the model type and its config, then the architecture and its own settings
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, "llama", {"rope.dimension_count": 16}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 32}, "llama", SLIDING),
    "mixtral": ("mixtral", EXPERTS, "llama", ROUTING),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, "qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}, "qwen3", {}),
    "qwen3moe": (
        *("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}),
        *("qwen3moe", ROUTING | {"expert_feed_forward_length": 64}),
    ),
    "gemma3": (
        *("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        *("gemma3", SLIDING | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}),
    ),
    "phi3": (
        *("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}),
        *("phi3", SLIDING | {"rope.dimension_count": 12}),
    ),
    "lfm2": (
        *("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}, "lfm2"),
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "attention.layer_norm_rms_epsilon": 1e-5},
    ),
    "gpt2": (
        *("gpt2", {"n_inner": 128}, "gpt2"),
        {"attention.head_count_kv": None, "attention.layer_norm_epsilon": 1e-5},
    ),
    "internlm2": ("llama", {}, "internlm2", {}),
    "chatglm": ("glm", {"head_dim": 16}, "chatglm", {"rope.dimension_count": 8}),
}


def mixed(name):
    """As in most files, matrices that are multiplied as one differ in type."""
    return TYPE.Q8_0 if "attn_v" in name or "embd" in name else TYPE.Q5_0 if "gate" in name else TYPE.Q4_0


def convert(folder, case, kind_of=mixed, fuse=(), config=None, settings=None, tensors=lambda model: {}, **options):
    model_type, own_config, architecture, own = CASES[case]
    model = save(folder, model_type, **SIZES | own_config | (config or {}) | options)
    stored = tensors_of(model, architecture, kind_of, fuse) | tensors(model)
    return write(folder / "model.gguf", settings_of(model, architecture, own | (settings or {})), stored), model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("case", CASES)
def test_each_architecture_equals_the_reference(tmp_path, case, monkeypatch):
    path, model = convert(tmp_path, case)
    kept = note_blocks(monkeypatch)
    assert_equals_reference(llm := start(path), model)
    assert set(kept) == {True}
    if case not in ("internlm2", "chatglm"):  # whose references have other names
        targets = ["q_proj", "k_proj", "o_proj"] if "expert_count" in CASES[case][3] else "all-linear"
        assert_takes_an_adapter(llm, model, tmp_path, targets)


def test_an_adapter_for_a_matrix_that_the_file_has_in_parts(tmp_path):
    path, model = convert(tmp_path, "internlm2")
    down, up = torch.randn(4, 96) * 0.1, torch.randn(160, 4) * 0.1
    prefix = "base_model.model.model.layers.1.attention.wqkv"
    save_file({f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 4}))
    attention, updates = model.model.layers[1].self_attn, (up @ down).view(2, -1, 96).split([48, 16, 16], dim=1)
    for projection, update in zip((attention.q_proj, attention.k_proj, attention.v_proj), updates, strict=True):
        projection.weight += update.reshape(-1, 96)
    found = scores(start(path), lora_request=LoRARequest("tuned", 1, str(tmp_path)))
    assert found == pytest.approx(reference_scores(model, IDS), abs=5e-4)


@pytest.mark.parametrize(
    ("case", "fuse"),
    [("llama", ["attn_qkv"]), ("chatglm", ["attn_qkv"]), ("qwen3moe", ["attn_qkv", "ffn_gate_up_exps"])],
)
def test_fused_tensors(tmp_path, case, fuse):
    path, model = convert(tmp_path, case, lambda name: TYPE.Q4_1, fuse)
    assert_equals_reference(start(path), model)


@pytest.mark.parametrize("kind", [TYPE.F16, TYPE.BF16])
def test_floats_stay_as_they_are_or_are_quantised_on_request(tmp_path, kind):
    path, model = convert(tmp_path, "llama", lambda name: kind)
    assert_equals_reference(start(path), model)
    found, expected = scores(start(path, quantization="int8"))[1:], reference_scores(model, IDS)[1:]
    assert 1e-4 < np.median(np.abs(np.subtract(found, expected))) < 0.05


def test_llama_3s_divisors(tmp_path):
    rotary = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    rotary |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}

    def divisors(model):
        return {"rope_freqs.weight": (500 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq).numpy()}

    path, model = convert(tmp_path, "llama", rope_parameters=rotary, tensors=divisors)
    assert_equals_reference(start(path), model)


@pytest.mark.parametrize(
    ("rotary", "keys"),
    [
        ({"rope_type": "linear"}, {}),
        ({"rope_type": "yarn", "original_max_position_embeddings": 300}, {"original_context_length": 300}),
        (
            {"rope_type": "yarn", "beta_fast": 8, "truncate": False, "attention_factor": 0.8},
            {"yarn_beta_fast": 8.0, "yarn_truncate": False, "yarn_attn_factor": 0.8},
        ),
    ],
)
def test_rotary_scalings(tmp_path, rotary, keys):
    settings = {
        f"rope.scaling.{key}": own for key, own in (keys | {"type": rotary["rope_type"], "factor": 4.0}).items()
    }
    rotary = rotary | {"rope_theta": 500.0, "factor": 4.0}
    path, model = convert(tmp_path, "qwen2", settings=settings, rope_parameters=rotary)
    assert_equals_reference(start(path, max_model_len=1200), model)


def test_longrope(tmp_path):
    rotary = {"rope_type": "longrope", "attention_factor": 1.25} | FACTORS
    factors = {f"rope_factors_{name}.weight": np.float32(FACTORS[f"{name}_factor"]) for name in ("short", "long")}
    settings = {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 1.25}
    config = {"rope_parameters": rotary, "original_max_position_embeddings": 32}
    path, model = convert(tmp_path, "phi3", config=config, settings=settings, tensors=lambda model: factors)
    assert_equals_reference(start(path, max_model_len=64), model)


@pytest.mark.parametrize("pattern", [2, [True, False]])
def test_gemmas_declared_pattern_of_layers(tmp_path, pattern):
    config = {"num_hidden_layers": 2, "sliding_window_pattern": 2, "rope_local_base_freq": 300.0}
    settings = {"attention.sliding_window_pattern": pattern, "rope.freq_base_swa": 300.0}
    path, model = convert(tmp_path, "gemma3", config=config, settings=settings)
    assert_equals_reference(start(path), model)


def test_the_largest_gemma_scales_queries_by_its_width(tmp_path):
    sizes = {"num_hidden_layers": 62, "hidden_size": 24, "intermediate_size": 8, "head_dim": 8}
    path, model = convert(tmp_path, "gemma3", lambda name: TYPE.F32, config=sizes | {"query_pre_attn_scalar": 4})
    assert scores(start(path)) == pytest.approx(reference_scores(model, IDS), abs=5e-4)


def test_a_decoder_that_embeds_or_classifies(tmp_path):
    prompt, ids = {"prompt_token_ids": IDS}, torch.tensor([IDS])
    path, model = convert(tmp_path, "qwen2", settings={"pooling_type": 1})
    mean = model.model(ids).last_hidden_state[0].mean(0)
    found = start(path).embed(prompt, use_tqdm=False)[0].outputs.embedding
    assert_close(torch.tensor(found), mean / mean.norm(), atol=1e-4, rtol=0)

    head = {"cls.output.weight": model.lm_head.weight[[7, 9]].numpy()}
    settings = {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}
    path, _ = convert(tmp_path, "qwen2", settings=settings, tensors=lambda model: head)
    found = start(path).classify(prompt, use_tqdm=False)[0].outputs.probs
    assert found == pytest.approx(model(ids).logits[0, -1, [7, 9]].softmax(0).tolist(), abs=1e-4)


def convert_encoder(folder, model_type, auto, settings, **config):
    model = save(folder, model_type, auto, **config)
    tensors = tensors_of(model, "bert", lambda name: TYPE.F32 if "cls" in name else mixed(name))
    positions = 700 - (model_type == "roberta")  # the converter cuts off those up to the padding id
    tensors["position_embd.weight"] = tensors["position_embd.weight"][0][-positions:]
    own = {"attention.causal": False, "attention.layer_norm_epsilon": 1e-12, "attention.head_count_kv": None}
    own |= {"context_length": positions, "feed_forward_length": 128}
    return write(folder / "model.gguf", settings_of(model, "bert", own | settings), tensors), model


@pytest.mark.parametrize(("pooling_type", "rows"), [(None, [0]), (1, slice(None)), (2, [0]), (3, [-1])])
def test_bert_pools_as_its_file_says(tmp_path, pooling_type, rows):
    path, model = convert_encoder(tmp_path, "bert", transformers.AutoModel, {"pooling_type": pooling_type}, **SIZES)
    pooled = model(torch.tensor([IDS])).last_hidden_state[0, rows].mean(0)
    (result,) = start(path).embed({"prompt_token_ids": IDS}, use_tqdm=False)
    assert_close(torch.tensor(result.outputs.embedding), pooled / pooled.norm(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("roberta", SIZES | {"type_vocab_size": 1, "num_labels": 1}),
        ("distilbert", {"hidden_dim": 128, "num_labels": 3}),
    ],
)
def test_encoders_that_classify(tmp_path, model_type, config):
    path, model = convert_encoder(tmp_path, model_type, transformers.AutoModelForSequenceClassification, {}, **config)
    logits = model(torch.tensor([IDS])).logits[0]
    (result,) = start(path).classify({"prompt_token_ids": IDS}, use_tqdm=False)
    expected = logits.sigmoid() if len(logits) == 1 else logits.softmax(0)
    assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_classifier_that_lost_its_pooler_is_refused(tmp_path):
    model = save(tmp_path, "bert", transformers.AutoModel)
    tensors = tensors_of(model, "bert") | {"cls.output.weight": np.ones((2, 96), np.float32)}
    own = {"attention.layer_norm_epsilon": 1e-12, "attention.head_count_kv": None}
    with pytest.raises(ValueError, match="drops BERT's pooler"):
        start(write(tmp_path / "model.gguf", settings_of(model, "bert", own), tensors))


@pytest.mark.native
def test_ranks_cut_inside_blocks(tmp_path, monkeypatch):
    _, model = convert(tmp_path, "qwen3moe")
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPANWISE_NUM_THREADS", "2")
    with start("model.gguf", tensor_parallel_size=2) as llm:  # each has 48 of the 96 inputs of attention's output
        assert_equals_reference(llm, model)
