"""Speculation saves steps, and changes nothing else."""

import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from spanwise import InvalidInputError
from spanwise.engine.speculation.config import SpeculativeConfig
from spanwise.engine.speculation.ngram import Lookup
from spanwise.engine.stat_logger import StatLogger
from spanwise.runner.output import RunnerOutput
from tests.support import tiny
from tests.support.tiny import greedy, held_blocks, load, random_ids, run, script, seeded, tokens, trace

IDS = random_ids(70)
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}


class Tally(StatLogger):
    def __init__(self, llm):
        self.checks, llm._engine.stat_logger = [], self

    def speculated(self, drafted, accepted):
        self.checks.append((drafted, accepted))

    @property
    def accepted(self):
        return sum(accepted for _, accepted in self.checks)


@pytest.fixture(scope="module")
def similar(folder, tmp_path_factory):
    """A draft that is often right, and often wrong."""
    path = shutil.copytree(folder, tmp_path_factory.mktemp("draft") / "model")
    noise, weights = torch.Generator().manual_seed(0), load_file(path / "model.safetensors")
    weights["lm_head.weight"] += torch.randn(weights["lm_head.weight"].shape, generator=noise) * 0.04
    save_file(weights, path / "model.safetensors")
    return path


@pytest.mark.native
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(
    "limits", [{}, {"max_num_batched_tokens": 9}, {"num_gpu_blocks_override": 9, "max_model_len": 120}], ids=str
)
def test_no_token_logprob_or_state_changes(llm, folder, similar, method, limits):
    few = {"allowed_token_ids": IDS[:3], "logprobs": 2, "hidden_states": "all"}
    params = [
        greedy(50, **few, hidden_layers=[1], prompt_logprobs=0),
        seeded(40, **few, n=2, temperature=0.5, min_p=0.05, repetition_penalty=1.1),
        seeded(40, logprobs=0, temperature=0.3),
        greedy(40, structured_outputs={"regex": "(abc){12}"}, stop="cabcabcabca"),
    ]
    fast = load(folder, speculative_config=NGRAM if method == "ngram" else {"model": similar}, **limits)
    tally, prompts = Tally(fast), [IDS, {"prompt_embeds": llm.embed_tokens(IDS[:9])}, IDS[:33], "abc"]
    expected = llm.generate(prompts, params, use_tqdm=False)
    for _ in range(2):  # the second time reads what the first left in the cache
        results = fast.generate(prompts, params, use_tqdm=False)
        assert list(map(trace, results)) == list(map(trace, expected))
        assert results[-1].outputs == expected[-1].outputs
    assert 10 < tally.accepted < sum(drafted for drafted, _ in tally.checks)
    assert held_blocks(fast) == 0
    assert method == "ngram" or not fast._engine.speculator.proposer.scheduler.pool.held


def test_a_copy_takes_a_step_and_a_matmul_for_several_tokens_and_is_cached(folder, monkeypatch):
    llm, seen, matmuls = load(folder, speculative_config=NGRAM), [], []
    logits, copied = RunnerOutput.logits, list(range(100, 161))
    monkeypatch.setattr(RunnerOutput, "logits", lambda self, x: matmuls.append(len(x)) or logits(self, x))

    def watch(output_ids, row):
        seen.append(output_ids)
        return row

    assert tokens(run(llm, copied, greedy(61, logits_processors=[script(copied), watch]))) == copied
    assert matmuls == [1, 2, 3, *[6] * 9, 1]
    assert seen == [copied[:length] for length in range(61)]
    assert run(llm, copied * 2, greedy(1)).num_cached_tokens == 112


@pytest.mark.native
@pytest.mark.parametrize("params", [greedy(43), seeded(43)], ids=["greedy", "seeded"])
def test_a_draft_that_equals_the_target_is_right_again_after_each_miss(folder, params):
    def swerve(output_ids, logits):
        logits[9] += 1e9 * (len(output_ids) in (9, 23))  # the first is just before a block's end
        return logits

    llm = load(folder, speculative_config={"method": "draft_model", "model": folder})
    tally = Tally(llm)
    run(llm, IDS, params)
    assert tally.checks == [(5, 5)] * 7
    tally.checks.clear()
    params.logits_processors = [swerve]
    run(llm, IDS[:-1], params)
    assert sum(accepted < drafted for drafted, accepted in tally.checks) == 2


def test_a_draft_catches_up_a_budget_at_a_time_and_stops_at_its_context(folder, monkeypatch):
    llm = load(folder, speculative_config={"model": folder, "max_model_len": 90}, max_num_batched_tokens=20)
    engine, tally, rows = llm._engine, Tally(llm), []
    execute = engine.speculator.proposer._runner.execute
    monkeypatch.setattr(
        engine.speculator.proposer._runner,
        "execute",
        lambda step: rows.extend(r.length for r in step.runs) or execute(step),
    )
    engine.add(engine.input_processor.request("", IDS, greedy(40)))
    while engine.requests:
        rows.clear()
        engine.step()
        assert sum(rows) <= 20 + 4
    assert 10 <= tally.accepted <= 20


def test_it_backs_off_from_misses_and_full_batches_and_comes_back(folder):
    llm = load(folder, speculative_config=NGRAM | {"disable_by_batch_size": 2})
    tally, prompt = Tally(llm), list(range(10, 330))
    backwards = list(range(300, 100, -1))  # every token has a match, and every draft token is wrong
    run(llm, prompt, greedy(200, logits_processors=[script(backwards)]))
    assert tally.accepted == 0
    assert 0 < sum(drafted for drafted, _ in tally.checks) <= 18
    run(llm, prompt, greedy(290, logits_processors=[script(backwards + prompt)]))
    assert tally.accepted >= 45
    tally.checks.clear()
    llm.generate([prompt[:40]] * 3, greedy(20, logits_processors=[script(prompt)]), use_tqdm=False)
    assert not tally.checks


@given(st.lists(st.sampled_from([1, 2, 3, None]), max_size=12), st.lists(st.integers(1, 3), min_size=1, max_size=6))
def test_lookup_copies_what_followed_the_longest_and_latest_match(prompt, output):
    ids, expected = prompt + output, []
    matches = [
        (size, at)
        for size in (2, 3)
        for at in range(size, len(ids))
        if ids[at - size : at] == ids[-size:] and None not in ids[at - size : at + 1]
    ]
    while (
        matches and len(expected) < max(matches)[0] - 1 and (token := (ids + expected)[max(matches)[1] + len(expected)])
    ):
        expected.append(token)
    assert Lookup(prompt, range(3, 1, -1)).propose(output, 4) == expected


def test_lookup_stays_with_a_source_that_is_right():
    lookup = Lookup([1, 2, 3, 4, 5, 3, 4, 6], range(2, 1, -1))
    assert lookup.propose([1, 2], 1) == [3]
    assert lookup.propose([1, 2, 3, 4], 9) == [5, 3, 4]


def test_lookup_runs_on_into_its_own_copy_and_stops_at_an_embedding():
    assert Lookup([0, 7] * 4, range(6, 1, -1)).propose([0], 9) == [7, 0, 7, 0, 7]
    assert Lookup([1, 2, 3, 4, 5, None, 6], range(4, 1, -1)).propose([1, 2, 3, 4], 9) == [5]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("ngram", "dictionary"),
        ({}, "method"),
        ({"method": "eagle"}, "eagle"),
        ({"method": "draft_model"}, "model"),
        (NGRAM | {"speculative_token_tree": "[]"}, "speculative_token_tree"),
        (NGRAM | {"num_speculative_tokens": 0}, "num_speculative_tokens"),
        (NGRAM | {"prompt_lookup_min": 3, "prompt_lookup_max": 2}, "prompt_lookup_min"),
        (NGRAM | {"model": "a"}, "model does not apply"),
        ({"model": "a", "prompt_lookup_max": 3}, "prompt_lookup_max"),
    ],
)
def test_bad_settings_are_refused_by_name(config, named):
    with pytest.raises(InvalidInputError, match=named):
        SpeculativeConfig.read(config)


def test_a_draft_must_be_a_decoder_with_the_same_vocabulary(llm, folder, tmp_path):
    tiny.save_model(tmp_path, vocab_size=325)
    with pytest.raises(InvalidInputError, match="another vocabulary"):
        load(folder, speculative_config={"model": tmp_path})
    tiny.save_tokenizer(tmp_path, tiny.sentencepiece_tokenizer())
    with pytest.raises(InvalidInputError, match="another vocabulary"):
        load(folder, speculative_config={"model": tmp_path})
    for name in ("tokenizer.json", "tokenizer_config.json"):  # only the padding differs now
        shutil.copy(folder / name, tmp_path)
    padded = load(folder, speculative_config={"model": tmp_path})
    assert tokens(run(padded, [329, 5], greedy())) == tokens(run(llm, [329, 5], greedy()))

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=330, **sizes)).save_pretrained(tmp_path / "encoder")
    with pytest.raises(InvalidInputError, match="cannot generate"):
        load(folder, speculative_config={"model": tmp_path / "encoder"})
