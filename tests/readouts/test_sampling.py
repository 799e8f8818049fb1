import copy
import math
from collections import Counter

import pytest
import torch
import transformers

from spanwise import SamplingParams
from tests.support import tiny
from tests.support.tiny import (
    EOS,
    greedy,
    load,
    random_ids,
    reference_greedy,
    reference_logits,
    run,
    script,
    seeded,
    tokens,
)

IDS = random_ids(21)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"n": 10**9},
        {"temperature": math.nan},
        {"temperature": 2.1},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_k": 1.5},
        {"top_k": -2},
        {"min_p": 1.1},
        {"seed": 2**64},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"max_tokens": -1},
        {"min_tokens": 17},
        {"stop": ""},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": [-1]},
        {"allowed_token_ids": []},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": {"one": 1}},
        {"logprobs": -2},
        {"logprob_token_ids": list(range(129))},
        {"hidden_states": "first"},
        {"hidden_layers": [0]},
        {"logits_processors": [dict]},
        {"truncate_prompt_tokens": 0},
        {"best_of": 0},
        {"length_penalty": 2},
        {"structured_outputs": "a"},
        {"flat_logprobs": True},
    ],
    ids=lambda options: str(options)[:40],
)
def test_bad_parameters_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {tiny.VOCABULARY: 1}},
        {"stop_token_ids": [tiny.VOCABULARY]},
        {"allowed_token_ids": [tiny.VOCABULARY]},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"hidden_layers": [3], "hidden_states": "all"},
        {"logits_processors": [lambda logits: logits]},
        {"allowed_token_ids": [EOS], "min_tokens": 1},
        {"allowed_token_ids": [5], "logit_bias": {5: -math.inf}},
        {"truncate_prompt_tokens": 701},
    ],
    ids=lambda options: str(options)[:30],
)
def test_parameters_that_do_not_fit_the_model_are_refused(llm, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        llm.generate(IDS, SamplingParams(**options))


def test_parameters_are_checked_again_and_left_unchanged(llm):
    params = greedy()
    before = copy.deepcopy(params)
    run(llm, IDS, params)
    assert params == before
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        llm.generate(IDS, params)


def test_samples_follow_the_reference_distribution(folder, reference):
    expected = reference_logits(reference, IDS)[-1:]
    for warper in (
        transformers.TemperatureLogitsWarper(1.3),
        transformers.MinPLogitsWarper(0.05),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.8),
    ):
        expected = warper(None, expected)
    expected = expected[0].softmax(0)
    params = seeded(1, n=3000, temperature=1.3, min_p=0.05, top_k=12, top_p=0.8, logprobs=0)
    outputs = run(load(folder, logprobs_mode="processed_logprobs"), IDS, params).outputs
    counts = Counter(output.token_ids[0] for output in outputs)
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    for token, count in counts.items():
        assert abs(count - 3000 * expected[token]) < 4 * math.sqrt(3000 * expected[token])
    ((token, entry),) = outputs[0].logprobs[0].items()
    assert entry.logprob == pytest.approx(math.log(expected[token]), abs=1e-4)


@pytest.mark.parametrize("options", [{"temperature": 1e-30}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}], ids=str)
def test_tiny_values_act_greedily(llm, options):
    assert tokens(run(llm, IDS, seeded(30, **options))) == tokens(run(llm, IDS, greedy(30)))


def test_a_huge_top_k_filters_nothing(llm):
    assert tokens(run(llm, IDS, seeded(30, top_k=10**30))) == tokens(run(llm, IDS, seeded(30)))


def test_sample_i_is_the_lone_request_with_seed_plus_i(llm):
    outputs = run(llm, IDS, seeded(20, n=4)).outputs
    assert [output.index for output in outputs] == [0, 1, 2, 3]
    assert [output.token_ids for output in outputs] == [tokens(run(llm, IDS, seeded(20, seed=7 + i))) for i in range(4)]
    assert len({tuple(output.token_ids) for output in outputs}) == 4


def test_unseeded_requests_differ_and_follow_the_engine_seed(folder):
    def samples(seed):
        return [tokens(result) for result in load(folder, seed=seed).generate([IDS] * 2, seeded(seed=None))]

    first, second = samples(1)
    assert first != second
    assert samples(1) == [first, second] != samples(2)


@pytest.mark.parametrize("embedded", [False, True])
def test_penalties_count_the_right_tokens(llm, reference, embedded):
    def penalise(output, logits):
        seen = list(set(output if embedded else IDS + output))
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.4, logits[seen] * 1.4)
        for token, count in Counter(output).items():
            logits[token] -= -0.9 * count + 0.6
        return logits

    params = greedy(40, repetition_penalty=1.4, frequency_penalty=-0.9, presence_penalty=0.6)
    result = run(llm, llm.embed_tokens(IDS) if embedded else IDS, params)
    assert tokens(result) == reference_greedy(reference, IDS, 40, penalise)


def test_bias_allowed_ids_and_min_tokens(llm):
    assert set(tokens(run(llm, IDS, seeded(30, allowed_token_ids=[5, 6], logit_bias={7: 100})))) == {5, 6}
    output = run(llm, IDS, SamplingParams(logit_bias={EOS: 100, 9: 80}, stop_token_ids=[9], min_tokens=3)).outputs[0]
    assert (len(output.token_ids), output.token_ids[-1], output.stop_reason) == (4, EOS, None)
    assert not {EOS, 9} & set(output.token_ids[:3])


def test_bad_words_are_never_completed_even_by_a_processor(llm, tokenizer):
    for spelling in ("zq", " zq"):
        word = tokenizer.encode(spelling, add_special_tokens=False)
        said = tokens(run(llm, IDS, greedy(len(word), bad_words=["zq"], logits_processors=[script(word)])))
        assert said[:-1] == word[:-1]
        assert said[-1] != word[-1]


def test_generation_ends_with_the_context(llm):
    output = run(llm, random_ids(697), greedy(None)).outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_ids_beyond_the_tokenizer_are_accepted_everywhere(llm):
    extra = tiny.VOCABULARY - 1
    assert extra >= len(llm.get_tokenizer())
    output = run(llm, [extra], greedy(2, logit_bias={extra: 100}, logprobs=1)).outputs[0]
    assert (output.token_ids, output.text) == ([extra, extra], "")


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logits"])
def test_logprobs_are_raw_unless_asked(folder, reference, mode):
    llm = load(folder, logprobs_mode=mode, max_logprobs=-1)
    logits = reference_logits(reference, IDS)[-1]
    worst = int(logits.argmin())
    asked = [{"logprobs": 3}, {"logprobs": -1}, {"logprob_token_ids": [4, 5]}, {}]
    results = llm.generate([IDS] * 4, [greedy(1, logit_bias={worst: 50}, **options) for options in asked])
    few, every, named, plain = (result.outputs[0] for result in results)
    logits[worst] += 50 * (mode == "processed_logits")
    expected = logits.log_softmax(0) if mode == "raw_logprobs" else logits
    order = logits.argsort(descending=True).tolist()
    assert list(few.logprobs[0]) == list(dict.fromkeys([worst, *order[:3]]))
    assert list(named.logprobs[0]) == [worst, 4, 5]
    assert len(every.logprobs[0]) == tiny.VOCABULARY
    for token, entry in (few.logprobs[0] | named.logprobs[0]).items():
        assert (entry.logprob, entry.rank) == (pytest.approx(float(expected[token]), abs=1e-4), order.index(token) + 1)
    assert few.cumulative_logprob == few.logprobs[0][worst].logprob
    assert (plain.logprobs, plain.cumulative_logprob) == (None, None)
