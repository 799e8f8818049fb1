"""Decoders that run on Transformers' own code, and those that must not."""

import logging
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.olmo2 import modeling_olmo2

from spanwise.utils import machine
from tests.support.families import (
    IDS,
    SIZES,
    WINDOW,
    assert_equals_reference,
    assert_int8_stays_close,
    assert_takes_an_adapter,
    edit_config,
    save,
    scores,
    start,
)
from tests.support.tiny import greedy, reference_scores, run, tokens

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 24}
SMALL = EXPERTS | LATENT | ROUTED | {"num_experts": 4, "sliding_window": WINDOW, "first_k_dense_replace": 1}
SMALL |= dict.fromkeys(("ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size", "word_embed_proj_dim"), 96)
DENSE = {
    "gemma2": {"head_dim": 16, "sliding_window": WINDOW, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    "falcon": {},
    "gpt2": {"head_dim": 8},  # it reads neither this nor num_key_value_heads
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", DENSE)
def test_a_dense_decoder_equals_the_reference(tmp_path, caplog, family):
    model = save(tmp_path, family, **DENSE[family])
    with caplog.at_level(logging.INFO):
        llm = start(tmp_path, model_impl="transformers" if family == "gpt2" else "auto")
    assert f"{type(model).__name__} runs on the Transformers fallback" in caplog.text
    assert_equals_reference(llm, model)
    first, again = (run(llm, IDS, greedy(3)) for _ in range(2))
    assert (tokens(again), again.num_cached_tokens >= 32) == (tokens(first), True)
    assert_int8_stays_close(tmp_path, model, model_impl="transformers")
    assert_takes_an_adapter(llm, model, tmp_path)


@pytest.mark.parametrize("original_format", [True, False])
def test_latent_attention_and_experts(tmp_path, original_format):
    config = LATENT | ROUTED | {"num_key_value_heads": 6, "first_k_dense_replace": 1}
    model = save(tmp_path, "deepseek_v3", original_format=original_format, **config)
    assert_equals_reference(start(tmp_path), model)
    with pytest.raises(ValueError, match=r"quantization.*experts"):
        start(tmp_path, quantization="int8")


def test_16_bit_weights_and_dummy_ones(tmp_path):
    save(tmp_path, "olmo2").to(torch.bfloat16).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    assert scores(start(tmp_path, dtype="auto")) == pytest.approx(reference_scores(model, IDS), abs=0.1)
    assert len(tokens(run(start(tmp_path, load_format="dummy"), IDS, greedy(2)))) == 2


def test_classifiers_and_bare_models(tmp_path):
    prompt, ids = {"prompt_token_ids": IDS}, torch.tensor([IDS])
    model = save(tmp_path, "starcoder2", transformers.AutoModelForSequenceClassification, num_labels=3)
    (result,) = start(tmp_path).classify(prompt, use_tqdm=False)
    assert result.outputs.probs == pytest.approx(model(ids).logits[0].softmax(0).tolist(), abs=1e-4)
    last = save(tmp_path, "starcoder2", transformers.AutoModel)(ids).last_hidden_state[0, -1]
    (result,) = start(tmp_path).embed(prompt, use_tqdm=False)
    assert_close(torch.tensor(result.outputs.embedding), last / last.norm(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("bloom", {}, "attention interface"),
        ("falcon", {"alibi": True}, "FalconForCausalLM"),
        ("gpt_oss", EXPERTS, "sinks"),
        ("mamba", {}, "linear_attention layers|state-space"),
        ("nemotron_h", {}, "linear_attention layers|state-space"),  # its config holds an infinity
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("olmo2", {"is_causal": False}, "causal"),
        ("doge", {}, "computes with its attention mask"),
    ],
)
def test_other_attention_is_refused_by_name(tmp_path, family, config, cause):
    name = type(save(tmp_path, family, **config)).__name__
    with pytest.raises(ValueError, match=cause) as refusal:
        start(tmp_path, model_impl="transformers")
    assert f"{name!r} cannot run on the Transformers fallback" in str(refusal.value)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_decoder_in_transformers_is_right_or_refused(tmp_path, family, record_property):
    try:
        usual = transformers.AutoConfig.for_model(family).to_dict()
        config = {name: value for name, value in SMALL.items() if name in usual}
        config |= {"num_key_value_heads": 6} if "kv_lora_rank" in usual else {}
        config |= {"head_dim": 16} if "head_dim" in usual and "kv_lora_rank" not in usual else {}
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(family, **SIZES | config)
            )
        assert outline.num_parameters() < 20_000_000, "it stays large"
        model = save(tmp_path, family, **config)
        assert model(torch.tensor([IDS]), use_cache=False).logits.isfinite().all()
    except Exception as error:
        pytest.skip(f"no tiny model: {type(error).__name__}: {str(error)[:80]}")
    try:
        llm = start(tmp_path, model_impl="transformers")
    except ValueError as error:
        refusal = str(error)
    else:
        return assert_equals_reference(llm, model)
    record_property("refusal", refusal)
    causes = "cannot run on the Transformers fallback", "is a text encoder"
    assert any(f"{type(model).__name__!r} {cause}" in refusal for cause in causes)


def test_the_trial_finds_what_no_config_shows(tmp_path, monkeypatch):
    save(tmp_path, "olmo2")
    with monkeypatch.context() as patch:
        patch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda _, x: x.cumsum(1))  # positions mix outside attention
        with pytest.raises(ValueError, match="did not reproduce"):
            start(tmp_path)

    def chunked(position_ids, **options):
        return transformers.masking_utils.create_chunked_causal_mask(**options)

    monkeypatch.setattr(modeling_olmo2, "create_causal_mask", chunked)
    with pytest.raises(ValueError, match="chunked"):
        start(tmp_path, hf_overrides={"attention_chunk_size": 500})


def test_a_scaling_that_follows_the_batch_is_kept_from_starting(tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    model = save(tmp_path, "olmo2", rope_parameters=factors | {"original_max_position_embeddings": 48})
    assert_equals_reference(start(tmp_path), model)
    with pytest.raises(ValueError, match=r"longrope.*48"):
        start(tmp_path, max_model_len=49)


def test_no_code_that_a_checkpoint_names_is_run(tmp_path):
    model = save(tmp_path, "olmo2")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = dict.fromkeys(("attn_implementation", "_attn_implementation", "_experts_implementation"), "no_such_kind")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, **names)
    assert_equals_reference(start(tmp_path, trust_remote_code=True), model)
    edit_config(tmp_path, architectures=["OwnForCausalLM"], model_type="own")
    with pytest.raises(ValueError, match=r"OwnForCausalLM.*never run"):
        start(tmp_path, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


def test_without_the_fallback(folder, monkeypatch):
    other = {"architectures": ["Olmo2ForCausalLM"]}
    with pytest.raises(ValueError, match=r"Olmo2ForCausalLM.*model_impl"):
        start(folder, hf_overrides=other, model_impl="spanwise")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"Olmo2ForCausalLM.*pip install '\.\[transformers\]'"):
        start(folder, hf_overrides=other)


def test_experts_that_would_not_fit_are_refused_before_they_are_read(tmp_path, monkeypatch):
    save(tmp_path, "mixtral", **EXPERTS)
    monkeypatch.setattr(machine, "available_memory", lambda: 100_000)
    with pytest.raises(ValueError, match="in float32, such as its experts"):
        start(tmp_path, model_impl="transformers")


def test_an_activation_that_awq_scaled_is_refused(tmp_path):
    save(tmp_path, "starcoder2")
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"model.layers.0.mlp.act.scales": torch.ones(SIZES["intermediate_size"])}, path)
    edit_config(tmp_path, quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(ValueError, match=r"scaled activation, model\.layers\.0\.mlp\.act"):
        start(tmp_path)
