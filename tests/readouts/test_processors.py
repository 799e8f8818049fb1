import copy
import functools
import math

import pytest
import torch

from spanwise import SamplingParams
from tests.support.tiny import (
    EOS,
    greedy,
    held_blocks,
    load,
    prompt_scores,
    random_ids,
    reference_scores,
    run,
    script,
    seeded,
    tokens,
)

IDS = random_ids(37)


def test_both_signatures_run_in_order_and_before_penalties(llm):
    seen = []

    def first(prompt_ids, output_ids, logits):
        seen.append((prompt_ids, output_ids))
        return torch.zeros_like(logits)

    def second(output_ids, logits, gain=1, *, extra_args):
        logits[[10, 11]] += torch.tensor([gain, extra_args["runner_up"]])
        return logits

    processors = [first, functools.partial(second, gain=2.0)]
    params = greedy(3, logits_processors=processors, presence_penalty=1, extra_args={"runner_up": 1.5})
    assert tokens(run(llm, {"parts": [[5], llm.embed_tokens([6])]}, params)) == [10, 11, 10]
    assert seen == [([5, None], []), ([5, None], [10]), ([5, None], [10, 11])]


def test_each_sequence_has_its_own_state_under_forks_chunks_and_preemption(folder, reference):
    clones = []

    class Recorder:
        calls = ()

        def clone(self):
            clones.append(copy.copy(self))
            return clones[-1]

        def __call__(self, output_ids, logits):
            self.calls = (*self.calls, output_ids)
            return logits

    llm = load(folder, num_gpu_blocks_override=6, max_num_batched_tokens=9)
    original = Recorder()
    params = seeded(30, n=3, logits_processors=[original], prompt_logprobs=0, min_tokens=2, repetition_penalty=1.1)
    results = llm.generate([IDS, IDS[::-1]], params)
    assert llm._engine.scheduler.preemptions > 0
    outputs = [output.token_ids for result in results for output in result.outputs]
    assert sorted(clone.calls for clone in clones) == sorted(tuple(ids[:at] for at in range(30)) for ids in outputs)
    assert original.calls == ()
    assert prompt_scores(results[0]) == pytest.approx(reference_scores(reference, IDS), abs=2e-4)
    assert held_blocks(llm) == 0


def test_a_processor_cannot_end_a_request_before_min_tokens(llm):
    output = run(llm, IDS, SamplingParams(min_tokens=2, logits_processors=[script([EOS] * 3)])).outputs[0]
    assert [token == EOS for token in output.token_ids] == [False, False, True]


def test_an_infinite_logit_is_a_forced_choice(llm):
    def force(output_ids, logits):
        return logits.index_fill(0, torch.tensor(9), math.inf)

    assert tokens(run(llm, IDS, seeded(2, top_p=0.5, logits_processors=[force]))) == [9, 9]


class CannotClone:
    def clone(self):
        raise RuntimeError("no copies")

    def __call__(self, output_ids, logits):
        return logits


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda ids, logits: logits if len(ids) < 2 else 1 / 0, "ZeroDivisionError"),
        (lambda ids, logits: None, "not NoneType"),
        (lambda ids, logits: logits[:5], "not shape [5]"),
        (lambda ids, logits: logits * math.nan, "NaN"),
        (lambda ids, logits: logits - math.inf, "banned"),
        (CannotClone(), "no copies"),
    ],
)
def test_a_failing_processor_ends_its_request_alone(llm, caplog, processor, cause):
    bad, good = llm.generate([IDS, IDS], [seeded(n=3, logprobs=1, logits_processors=[processor]), greedy()])
    assert [(output.finish_reason, cause in output.stop_reason) for output in bad.outputs] == [("error", True)] * 3
    assert cause in caplog.text
    assert tokens(good) == tokens(run(llm, IDS, greedy()))


def test_a_processor_that_calls_its_own_engine_fails_alone(llm):
    def nested(output_ids, logits):
        llm.generate("a")

    assert "load a second one" in run(llm, IDS, greedy(logits_processors=[nested])).outputs[0].stop_reason
