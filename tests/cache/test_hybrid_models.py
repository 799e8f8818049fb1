"""Recurrent state and sliding windows under every feature and pressure, against a plain engine with no cache."""

import pytest

from tests.models.test_families import GEMMA, LFM2
from tests.support import families
from tests.support.tiny import greedy, held_blocks, random_ids, run, seeded, tokens, trace

pytestmark = pytest.mark.native

IDS = random_ids(150)
MODELS = {
    "lfm2": ("lfm2", LFM2),
    "only convolutions": ("lfm2", LFM2 | {"layer_types": ["conv"] * 3, "conv_L_cache": 7}),
    "gemma": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6}),
    "only windows": ("mistral", {"sliding_window": 19}),
}
CONDITIONS = {
    "chunked": {"max_num_batched_tokens": 7},
    "cached": {},
    "large blocks": {"block_size": 48},
    "preempted": {"num_gpu_blocks_override": 13, "max_model_len": 200},
    "n-gram": {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "disable_by_batch_size": 99}},
    "draft model": {"speculative_config": {"disable_by_batch_size": 99}},
    "eager": {"enforce_eager": True},
}


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    family, config = MODELS[request.param]
    families.save(folder := tmp_path_factory.mktemp("hybrid"), family, **config)
    return folder


@pytest.fixture(scope="module")
def plain(checkpoint):
    """Its context is no longer than a step, so it frees no window."""
    llm = families.start(checkpoint, max_num_batched_tokens=256, max_model_len=256, enable_prefix_caching=False)
    assert not any(hasattr(spec, "size") for spec, _ in llm._engine.capacity.layout.groups)
    return llm


@pytest.fixture(scope="module")
def requests(plain):
    few = {"allowed_token_ids": IDS[:3], "logprobs": 1}
    pairs = [
        (IDS, greedy(40, prompt_logprobs=0, **few)),
        ({"prompt_embeds": plain.embed_tokens(IDS[:70])}, seeded(30, n=3, **few)),
        (IDS[:64], greedy(20, use_beam_search=True, best_of=3, n=2, logprobs=0)),
        (IDS[:100] + IDS[:9], greedy(20, hidden_states="all", hidden_layers=[1, -1], **few)),
        (IDS[:100] + IDS[9:30], seeded(20, hidden_states="all", **few)),
        (IDS[:1], greedy(50, **few)),
        (IDS[5:30], greedy(40, logprobs=0, frequency_penalty=0.2)),  # a draft model is right until it is penalised
    ]
    return *zip(*pairs, strict=True), [trace(run(plain, *pair)) for pair in pairs]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_no_bit_changes(checkpoint, requests, condition):
    prompts, params, expected = requests
    options, accepted = dict(CONDITIONS[condition]), []
    if condition == "draft model":
        options["speculative_config"] = options["speculative_config"] | {"model": checkpoint}
    llm = families.start(checkpoint, **{"max_num_batched_tokens": 40} | options)
    llm._engine.stat_logger.speculated = lambda drafted, right: accepted.append((drafted, right))
    assert len(llm._engine.capacity.layout.groups) > 1
    for _ in range(2):
        results = llm.generate(list(prompts), params, use_tqdm=False)
        assert list(map(trace, results)) == expected
    assert held_blocks(llm) == 0
    assert (llm._engine.scheduler.preemptions > 0) == (condition == "preempted")
    assert condition == "preempted" or results[0].num_cached_tokens == 144
    if "speculative_config" in options:
        assert 0 < sum(right for _, right in accepted) < sum(drafted for drafted, _ in accepted)


def test_a_next_turn_computes_only_what_is_new(checkpoint, plain):
    llm, params, conversation = families.start(checkpoint), greedy(30, logprobs=0), IDS[:50]
    for turn in range(3):
        result = run(llm, conversation, params)
        assert trace(result) == trace(run(plain, conversation, params))
        assert result.num_cached_tokens == (turn and (len(conversation) - 10) // 16 * 16)
        conversation = conversation + tokens(result) + IDS[:9]
