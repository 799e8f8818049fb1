"""Beam search against Transformers and against a plain search, and best_of."""

import asyncio
import itertools
import math

import pytest
import torch

from spanwise import AsyncEngineArgs, AsyncLLM, BeamSearchParams, InvalidInputError, SamplingParams
from spanwise.sampling_params import RequestOutputKind
from tests.support import tiny
from tests.support.tiny import EOS, greedy, held_blocks, load, random_ids, run, seeded, tokens, trace

IDS = random_ids(21)
FEW = [EOS, 70, 71]


def beams(width=4, max_tokens=8, **options):
    return greedy(max_tokens, **{"use_beam_search": True, "n": width} | options)


def found(result):
    return [(output.token_ids, pytest.approx(output.cumulative_logprob, abs=1e-3)) for output in result.outputs]


def gains(model, output, allowed=None, penalty=1.0, bias=0.0):
    seen = IDS + output
    logits = tiny.reference_logits(model, seen)[-1]
    logits[EOS] += bias
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if allowed:
        logits[[token for token in range(len(logits)) if token not in allowed]] = -math.inf
    return logits.log_softmax(-1)


def normed(output, total, norm, power):
    return total / (len(output) if norm == "output" else len(IDS) + len(output) - (output[-1] == EOS)) ** power


def test_beams_equal_transformers(llm, reference):
    options = {"num_beams": 5, "num_return_sequences": 5, "max_new_tokens": 14, "eos_token_id": None, "pad_token_id": 0}
    expected = reference.generate(torch.tensor([IDS]), do_sample=False, **options).tolist()
    (result,) = llm.beam_search([IDS], BeamSearchParams(5, 14, ignore_eos=True))
    assert [sequence.tokens for sequence in result.sequences] == expected
    for sequence in result.sequences:
        scores = tiny.reference_scores(reference, sequence.tokens)[len(IDS) :]
        own = [entry[token].logprob for entry, token in zip(sequence.logprobs, sequence.tokens[-14:], strict=True)]
        assert own == pytest.approx(scores, abs=1e-4)
        assert sequence.cum_logprob == pytest.approx(sum(scores), abs=1e-3)
        assert sequence.text == llm.get_tokenizer().decode(sequence.tokens)
    assert tokens(run(llm, IDS, beams(1, 14, best_of=5))) == expected[0][len(IDS) :]


@pytest.mark.parametrize(("norm", "power"), [("total", 1.0), ("total", 6.0), ("output", 1.0), ("output", -0.5)])
def test_a_wide_search_equals_trying_every_output(llm, reference, norm, power):
    bodies = [list(body) for length in range(4) for body in itertools.product(FEW[1:], repeat=length)]
    gain = {tuple(body): gains(reference, body, FEW, 1.4).tolist() for body in bodies}
    outputs = [[*body, last] for body in bodies for last in (FEW if len(body) == 3 else [EOS])]
    every = [(output, sum(gain[tuple(output[:at])][token] for at, token in enumerate(output))) for output in outputs]
    every.sort(key=lambda pair: -normed(*pair, norm, power))
    options = {"length_norm": norm, "length_penalty": power, "early_stopping": "never", "repetition_penalty": 1.4}
    assert found(run(llm, IDS, beams(8, 4, allowed_token_ids=FEW, ignore_eos=False, **options))) == every[:8]


def test_each_rule_for_stopping_equals_a_plain_search(llm, reference):
    def search(rule, width=3, most=12):
        def score(pair):
            return normed(*pair, "total", 8)

        live, ended = [([], 0.0)], []
        for length in range(1, most + 1):
            grown = []
            for output, total in live:
                best = gains(reference, output, penalty=1.2, bias=4).topk(2 * width)
                grown += [
                    ([*output, token], total + gain)
                    for gain, token in zip(*map(torch.Tensor.tolist, best), strict=True)
                ]
            live = sorted((pair for pair in grown if pair[0][-1] != EOS), key=lambda pair: -pair[1])[:width]
            ended += [pair for pair in grown if pair[0][-1] == EOS] + (live if length == most else [])
            ended = sorted(ended, key=score, reverse=True)[:width]
            if len(ended) == width and (rule is True or (rule is False and score(live[0]) <= score(ended[-1]))):
                break
        return ended

    options = {"ignore_eos": False, "logit_bias": {EOS: 4}, "repetition_penalty": 1.2, "length_penalty": 8}
    expected = {rule: search(rule) for rule in (True, False, "never")}
    assert expected[True] != expected["never"]
    for rule, outputs in expected.items():
        assert found(run(llm, IDS, beams(3, 12, early_stopping=rule, **options))) == outputs


@pytest.mark.native
@pytest.mark.parametrize(
    "limits",
    [
        {"max_num_seqs": 2},
        {"max_num_batched_tokens": 3},
        {"num_gpu_blocks_override": 3, "max_model_len": 48},
        {"max_num_seqs": 3, "enable_prefix_caching": False},
    ],
    ids=str,
)
def test_beams_that_cannot_share_a_step_give_the_same_bits(llm, folder, limits):
    params = beams(5, 16, logprobs=2, prompt_logprobs=1, hidden_states="all", hidden_layers=[1], frequency_penalty=1)
    tight = load(folder, **limits)
    results = tight.generate([IDS, IDS[:9]], params, use_tqdm=False)
    assert list(map(trace, results)) == [trace(run(llm, prompt, params)) for prompt in (IDS, IDS[:9])]
    assert held_blocks(tight) == 0


def test_beams_share_blocks_and_are_forgotten(llm, reference):
    engine, prompt = llm._engine, random_ids(160)
    engine.add(request := engine.input_processor.request("", prompt, beams(4, 10, n=2, best_of=4, hidden_states="all")))
    while not (results := engine.step()):
        assert len(engine.scheduler.queue) == len(request.open) == 4
        assert held_blocks(llm) <= 10 + 4
    assert (request.generated, len(request.sequences)) == (20, 2)
    for index, output in enumerate(results[0].outputs):
        expected = reference.model(torch.tensor([prompt + output.token_ids[:-1]])).last_hidden_state[0]
        torch.testing.assert_close(output.hidden_states, expected, atol=1e-4, rtol=0)
        assert output.index == index


def test_each_beam_has_its_own_processor(llm):
    class Follower:
        def __init__(self, seen=None):
            self.seen = seen

        def clone(self):
            return Follower(self.seen)

        def __call__(self, output_ids, logits):
            assert self.seen == (output_ids[:-1] if output_ids else None)
            self.seen = output_ids
            return logits

    assert found(run(llm, IDS, beams(logits_processors=[Follower()]))) == [
        (output.token_ids, output.cumulative_logprob) for output in run(llm, IDS, beams()).outputs
    ]


def test_stops_and_grammars_end_single_beams(llm):
    a, b, c = (llm.get_tokenizer().encode(letter, add_special_tokens=False)[0] for letter in "xyz")
    options = {"allowed_token_ids": [a, b, c], "stop": "xy", "stop_token_ids": [c], "length_penalty": 0}
    outputs = run(llm, IDS, beams(13, 3, **options)).outputs
    ends = {(output.text, output.stop_reason) for output in outputs if output.finish_reason == "stop"}
    assert ends == {("", "xy"), ("x", "xy"), ("y", "xy"), *((text, c) for text in ("", "x", "y", "xx", "yx", "yy"))}
    (result,) = llm.beam_search("Say ", BeamSearchParams(4, 9, structured_outputs={"choice": ["x", "yy", "zzz"]}))
    assert sorted(sequence.text for sequence in result.sequences) == ["<s>Say x", "<s>Say yy", "<s>Say zzz"]
    assert [(o.token_ids, o.finish_reason) for o in run(llm, IDS, beams(max_tokens=0)).outputs] == [([], "length")]


@pytest.mark.parametrize("fault", ["raises", "bans", "cannot be cloned"])
def test_a_failing_search_ends_alone(llm, fault):
    class Faulty:
        late = False

        def clone(self):
            assert not (self.late and fault == "cannot be cloned")
            return self

        def __call__(self, output_ids, logits):
            self.late = len(output_ids) == 2
            assert not (self.late and fault == "raises")
            return logits - (math.inf if self.late and fault == "bans" else 0)

    failed, other = llm.generate([IDS] * 2, [beams(logits_processors=[Faulty()]), beams()], use_tqdm=False)
    assert [(len(output.token_ids), output.finish_reason) for output in failed.outputs] == [(2, "error")] * 4
    assert tokens(other) == tokens(run(llm, IDS, beams()))


@pytest.mark.parametrize("params", [beams(3, 30), seeded(30, n=3, best_of=5)], ids=["beams", "best_of"])
def test_an_abort_at_any_step_gives_n_outputs_and_frees_everything(folder, params):
    engine = load(folder, max_num_seqs=2)._engine
    for steps in range(1, 6):
        engine.add(engine.input_processor.request("a", IDS, params))
        assert not any(engine.step() for _ in range(steps))
        result = engine.abort("a")
        assert [(output.index, output.finish_reason) for output in result.outputs] == [(i, "abort") for i in range(3)]
        assert (result.finished, engine.scheduler.pool.held, len(engine.scheduler.queue)) == (True, 0, 0)


def test_best_of_keeps_the_likeliest_samples(llm):
    every = run(llm, IDS, seeded(n=6, logprobs=0)).outputs
    every.sort(key=lambda output: -output.cumulative_logprob)
    best = run(llm, IDS, seeded(n=2, best_of=6))
    assert found(best) == [(output.token_ids, output.cumulative_logprob) for output in every[:2]]
    assert [(output.index, output.logprobs) for output in best.outputs] == [(0, None), (1, None)]


def test_a_stream_has_one_output(llm, folder):
    async def stream(params):
        return [output async for output in engine.generate(IDS, params, "a")]

    engine = AsyncLLM(AsyncEngineArgs(model=folder, dtype="float32", kv_cache_memory_bytes=8 << 20))
    for params in (beams(output_kind=RequestOutputKind.DELTA), seeded(best_of=3, output_kind=RequestOutputKind.DELTA)):
        (result,) = asyncio.run(stream(params))
        assert result.outputs == run(llm, IDS, params).outputs
    engine.shutdown()


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"use_beam_search": True, "temperature": 1}, "temperature"),
        ({"use_beam_search": True, "n": 129}, "n"),
        ({"use_beam_search": True, "n": 3, "best_of": 2}, "best_of"),
        ({"use_beam_search": True, "early_stopping": "soon"}, "early_stopping"),
        ({"use_beam_search": True, "length_penalty": math.nan}, "length_penalty"),
        ({"early_stopping": True}, "early_stopping"),
        ({"best_of": 2}, "best_of"),
    ],
)
def test_refusals(options, field):
    with pytest.raises(InvalidInputError) as caught:
        SamplingParams(**{"temperature": 0} | options)
    assert caught.value.field == field
