"""Prompt scores and hidden states."""

import pytest
import torch

from spanwise.core.step import Step
from spanwise.runner.output import RunnerOutput
from tests.support.tiny import (
    greedy,
    load,
    prompt_scores,
    random_ids,
    reference_logits,
    reference_scores,
    run,
    script,
    seeded,
    tokens,
)

IDS = random_ids(48)


@pytest.fixture
def scored_rows(monkeypatch):
    rows, logits = [], RunnerOutput.logits
    monkeypatch.setattr(
        RunnerOutput, "logits", lambda self, states, *own: (rows.append(len(states)), logits(self, states, *own))[1]
    )
    return rows


def test_prompt_scores_are_the_raw_models(llm, reference):
    params = seeded(2, prompt_logprobs=3, top_k=1, allowed_token_ids=[5], logits_processors=[script([5, 5])])
    result = run(llm, IDS, params)
    assert prompt_scores(result) == pytest.approx(reference_scores(reference, IDS), abs=2e-4)
    orders = reference_logits(reference, IDS).argsort(descending=True).tolist()
    for entry, token, order in zip(result.prompt_logprobs[1:], IDS[1:], orders, strict=False):
        assert [(id, value.rank) for id, value in entry.items()] == [
            (id, order.index(id) + 1) for id in dict.fromkeys([token, *order[:3]])
        ]


def test_positions_without_an_id_get_no_score(llm, reference):
    result = run(llm, {"parts": [IDS[:10], llm.embed_tokens(IDS[10:20]), IDS[20:]]}, greedy(prompt_logprobs=0))
    expected = reference_scores(reference, IDS)
    assert prompt_scores(result) == pytest.approx([*expected[:10], *[None] * 10, *expected[20:]], abs=2e-4)


@pytest.mark.parametrize("length", [1, 700])
def test_max_tokens_0_scores_up_to_a_full_context_cold_and_cached(llm, reference, length):
    ids = random_ids(length)
    for top in (0, 1):
        result = run(llm, ids, seeded(0, n=2, prompt_logprobs=top))
        assert prompt_scores(result) == pytest.approx(reference_scores(reference, ids), abs=5e-4)
        assert [(output.token_ids, output.finish_reason) for output in result.outputs] == [([], "length")] * 2


def test_scores_are_computed_once_and_belong_to_their_token(llm, reference, scored_rows):
    prompts = [[*IDS, 5], [*IDS, 6], [*IDS[:47], 7, 8]]
    results = llm.generate(prompts, [greedy(0, prompt_logprobs=top) for top in (1, 2, 0)])
    assert sum(scored_rows) == 48 + 1 + 17
    for prompt, result in zip(prompts, results, strict=True):
        assert prompt_scores(result) == pytest.approx(reference_scores(reference, prompt), abs=2e-4)
    assert max(map(len, results[0].prompt_logprobs[1:])) == 2

    for top, computed in ((2, 0), (0, 0), (3, 47)):
        scored_rows.clear()
        result = run(llm, IDS, greedy(0, prompt_logprobs=top))
        assert (result.num_cached_tokens, sum(scored_rows)) == (48, computed)
        assert max(map(len, result.prompt_logprobs[1:])) == top + 1


def test_logits_are_made_in_bounded_slices(folder, reference, monkeypatch):
    monkeypatch.setattr("spanwise.runner.runner.LOGITS_BYTES", 7000)
    llm = load(folder)
    output = llm._engine.runner.execute(Step(()))
    assert max(len(logits) for _, logits in output.logits(output.kernels.upload(torch.zeros(48, 72)))) == 5
    for result in llm.generate([IDS] * 12, greedy(2, prompt_logprobs=0, logprobs=0)):
        assert prompt_scores(result) == pytest.approx(reference_scores(reference, IDS), abs=2e-4)


@pytest.mark.parametrize("options", [{}, {"num_gpu_blocks_override": 5, "max_num_batched_tokens": 11}], ids=str)
@pytest.mark.parametrize("layers", [None, [0, -1, 1]])
def test_hidden_states_of_every_position_fed(folder, reference, options, layers):
    llm = load(folder, **options)
    run(llm, IDS, greedy())
    every, last = llm.generate(
        [IDS] * 2, [seeded(20, n=2, hidden_states=k, hidden_layers=layers) for k in ("all", "last")]
    )
    assert every.num_cached_tokens == (0 if layers else 48)
    for whole, final in zip(every.outputs, last.outputs, strict=True):
        states = reference(torch.tensor([IDS + whole.token_ids[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.cat([states[layer] for layer in layers]) if layers else states[-1][0]
        torch.testing.assert_close(whole.hidden_states, expected, atol=2e-4, rtol=2e-4)
        torch.testing.assert_close(final.hidden_states, expected[..., -1, :], atol=2e-4, rtol=2e-4)


def test_hidden_states_without_generating(llm):
    result = run(llm, IDS, greedy(0, hidden_states="all"))
    assert (tokens(result), result.outputs[0].hidden_states.shape) == ([], (48, 72))
