"""Every kind of prompt with every feature: alone on a plain engine, and in one batch on engines under pressure."""

import functools
import math
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from spanwise import LoRARequest, Steering
from spanwise.engine.stat_logger import StatLogger
from tests.support.tiny import greedy, held_blocks, load, run, seeded, trace

pytestmark = pytest.mark.native

GLM = Path(__file__).parents[1] / "data" / "glm4v-tiny"
TEXT, PATTERN = "Describe the station in 2 words. Describe the station.", "(ab|[0-9]){12}"
KINDS = ("text", "ids", "embeddings", "parts", "image")
CONDITIONS = {
    "batched": {},
    "cache hit": {},
    "preemption": {"num_gpu_blocks_override": 9, "max_model_len": 100, "max_num_batched_tokens": 40},
    "ngram": {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "disable_by_batch_size": 99}},
    "draft": {"speculative_config": {"model": GLM, "num_speculative_tokens": 2}, "max_num_seqs": 8},
}


class Rotation:
    """Its bans depend on how often it was called, so one call too many or too few shows."""

    def __init__(self, calls=0):
        self.calls = calls

    def clone(self):
        return Rotation(self.calls)

    def __call__(self, output_ids, logits):
        logits[self.calls % 2 :: 2] = -math.inf
        self.calls += 1
        return logits


BEAMS = {"use_beam_search": True, "n": 2, "best_of": 3, "repetition_penalty": 1.1}
GRAMMAR, PROCESSOR = {"structured_outputs": {"regex": PATTERN}}, {"logits_processors": [Rotation()]}
SCORES, STATES = {"prompt_logprobs": 1}, {"hidden_states": "all"}
VECTORS = torch.randn(5, 128, generator=torch.Generator().manual_seed(0))
EDITS = [
    Steering(VECTORS[0], 1, 0.5, positions="output"),
    Steering(VECTORS[1], 0, mode="project_out"),
    Steering(VECTORS[2:], 1, mode="replace", positions=[3, 17, -1]),
]
INSIDE = {"steering": EDITS, "latent_steps": 3, "attention_layers": [-1], "attention_last": 5}
GUIDED = {"guidance_scale": 1.5, "negative_prompt": "A station."}
FEATURES = {
    "plain": greedy(20, logprobs=1),
    "beams": greedy(20, logprobs=1, **BEAMS),
    "grammar": seeded(24, logprobs=1, **GRAMMAR),
    "adapter": greedy(20, logprobs=1),
    "processor": seeded(20, logprobs=1, n=2, **PROCESSOR),
    "prompt scores": greedy(4, **SCORES),
    "hidden states": greedy(20, **STATES, hidden_layers=[1, -1]),
    "all": greedy(24, logprobs=1, **BEAMS, **GRAMMAR, **PROCESSOR, **SCORES, **STATES),
    "steering": greedy(20, logprobs=1, steering=EDITS, **SCORES),
    "attention": greedy(12, attention_layers=[0, -1]),
    "latent": seeded(12, logprobs=1, n=2, latent_steps=5, latent_input="soft", **SCORES, **STATES),
    "guidance": seeded(12, logprobs=1, n=2, **GUIDED),
    "all inside": greedy(24, logprobs=1, **BEAMS, **GRAMMAR, **INSIDE, **GUIDED, **SCORES, **STATES),
}
CASES = [(kind, feature) for feature in FEATURES for kind in KINDS]


@pytest.fixture(scope="module")
def plain():
    return load(GLM, enable_prefix_caching=False)


@pytest.fixture(scope="module")
def requests(plain, tmp_path_factory):
    folder, noise = tmp_path_factory.mktemp("lora"), torch.Generator().manual_seed(0)
    stem = "base_model.model.transformer.encoder.layers.0.self_attention.dense.lora_"
    update = {
        f"{stem}{part}.weight": torch.randn(shape, generator=noise) / 5
        for part, shape in (("A", (2, 128)), ("B", (128, 2)))
    }
    save_file(update, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    ids, rows = plain.get_tokenizer().encode(TEXT), plain.embed_tokens(TEXT)
    prompts = {
        "text": TEXT,
        "ids": {"prompt_token_ids": ids},
        "embeddings": {"prompt_embeds": rows},
        "parts": {"parts": [ids[:5], rows[5:20], ids[20:]]},
        "image": {"prompt": TEXT, "multi_modal_data": {"image": Image.open(GLM / "case.png")}},
    }
    adapters = dict.fromkeys(("adapter", "all", "all inside"), LoRARequest("tuned", 1, folder))
    return {(kind, feature): (prompts[kind], FEATURES[feature], adapters.get(feature)) for kind, feature in CASES}


@pytest.fixture(scope="module")
def alone(plain, requests):
    return {case: run(plain, prompt, params, lora_request=own) for case, (prompt, params, own) in requests.items()}


@pytest.fixture(scope="module")
def together(requests):
    @functools.cache
    def results(condition):
        llm, stat_logger, confirmed = load(GLM, **CONDITIONS[condition]), StatLogger(), []
        llm._engine.stat_logger, stat_logger.speculated = (
            stat_logger,
            lambda drafted, accepted: confirmed.append(accepted),
        )
        prompts, params, adapters = zip(*requests.values(), strict=True)
        for _ in range(2 if condition == "cache hit" else 1):
            outputs = llm.generate(list(prompts), params, lora_request=adapters, use_tqdm=False)
        assert (llm._engine.scheduler.preemptions > 0) == (condition == "preemption")
        assert any(confirmed) == ("speculative_config" in CONDITIONS[condition])
        assert held_blocks(llm) == 0
        return dict(zip(requests, outputs, strict=True))

    return results


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("condition", CONDITIONS)
def test_company_changes_no_bit(alone, together, condition, kind):
    for feature in FEATURES:
        result = together(condition)[kind, feature]
        assert trace(result) == trace(alone[kind, feature]), feature
        if condition == "cache hit" and feature not in ("hidden states", "attention"):  # which are not cached
            assert result.num_cached_tokens >= 32, feature


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_int8_cache_is_as_exact_in_company(requests, dtype):
    options = {"kv_cache_dtype": "int8", "dtype": dtype}
    plain, pressed = load(GLM, enable_prefix_caching=False, **options), load(GLM, **CONDITIONS["preemption"], **options)
    prompts, params, adapters = zip(*(requests[kind, "all"] for kind in KINDS), strict=True)
    results = pressed.generate(list(prompts), params, lora_request=adapters, use_tqdm=False)
    assert pressed._engine.scheduler.preemptions
    for result, prompt, own, adapter in zip(results, prompts, params, adapters, strict=True):
        assert trace(result) == trace(run(plain, prompt, own, lora_request=adapter))


@pytest.mark.parametrize("kind", KINDS)
def test_each_feature_takes_effect(alone, kind):
    base, everything = alone[kind, "plain"].outputs[0], alone[kind, "all"]
    assert len({tuple(output.token_ids) for output in alone[kind, "beams"].outputs}) == 2
    assert alone[kind, "adapter"].outputs[0].logprobs != base.logprobs
    for feature in ("steering", "latent", "guidance"):
        assert alone[kind, feature].outputs[0].logprobs[1] != base.logprobs[1], feature
    for output in alone[kind, "grammar"].outputs + everything.outputs + alone[kind, "all inside"].outputs:
        assert re.fullmatch(PATTERN, output.text)
    for output in alone[kind, "processor"].outputs + everything.outputs:
        assert all(token % 2 != at % 2 for at, token in enumerate(output.token_ids))
    for result in (alone[kind, "prompt scores"], everything):
        unscored = [token is None for token in result.prompt_token_ids]
        assert [entry is None for entry in result.prompt_logprobs] == [True, *unscored[1:]]
    for result in (alone[kind, "hidden states"], everything):
        output = result.outputs[0]
        assert output.hidden_states.shape[-2] == len(result.prompt_token_ids) + len(output.token_ids) - 1


@pytest.mark.parametrize("kind", ["ids", "embeddings", "parts"])
def test_a_text_in_another_form_gives_the_same_outputs(alone, kind):
    # Only a position with a token id adds to the repetition penalty.
    for feature in (name for name, params in FEATURES.items() if kind == "ids" or params.repetition_penalty == 1):
        assert trace(alone[kind, feature])[1] == trace(alone["text", feature])[1], feature
