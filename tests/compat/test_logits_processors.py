"""Logits processors that were written for vLLM's engine, or for Transformers."""

import threading

import pytest
import torch
import transformers
from spanwise.v1.sample.logits_processor import AdapterLogitsProcessor, LogitsProcessor
from spanwise.v1.sample.logits_processor.builtin import process_dict_updates

from spanwise import InvalidInputError
from tests.support import tiny
from tests.support.tiny import greedy, random_ids, run, tokens

IDS = random_ids(12)


class Counting(LogitsProcessor):
    """Counts up from `start`, by the live list of the output's ids."""

    def __init__(self, vllm_config, device, is_pin_memory):
        self.rows, self.width = {}, vllm_config.model_config.get_vocab_size()

    @classmethod
    def validate_params(cls, params):
        if not isinstance((params.extra_args or {}).get("start", 0), int):
            raise ValueError("start must be an integer")

    def update_state(self, update):
        process_dict_updates(self.rows, update, lambda params, prompt, output: params.extra_args and (params, output))

    def apply(self, logits):
        for row, (params, output) in self.rows.items():
            logits[row, torch.arange(self.width) != params.extra_args["start"] + len(output)] = -torch.inf
        return logits


class Adapted(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params):
        start = params.extra_args and params.extra_args["start"]
        return start and (
            lambda prompt, output, logits: logits + 1e4 * (torch.arange(len(logits)) == start + len(output))
        )


@pytest.mark.parametrize("kind", [Counting, f"{__name__}:Adapted"])
def test_an_engine_wide_processor(folder, reference, kind):
    llm = tiny.load(folder, logits_processors=[kind])
    params = [tiny.seeded(3, n=2, extra_args={"start": 20}), greedy(3), greedy(3, extra_args={"start": 40})]
    found = [
        output.token_ids for result in llm.generate([IDS] * 3, params, use_tqdm=False) for output in result.outputs
    ]
    assert found == [[20, 21, 22], [20, 21, 22], tiny.reference_greedy(reference, IDS, 3), [40, 41, 42]]


def test_what_cannot_run_is_refused(folder):
    with pytest.raises(InvalidInputError, match="start must be an integer"):
        run(tiny.load(folder, logits_processors=[Counting]), IDS, greedy(1, extra_args={"start": "a"}))
    for given, cause in (["no_such:Class"], "cannot load"), ([print], "not a subclass .* a function in SamplingParams"):
        with pytest.raises(InvalidInputError, match=cause):
            tiny.load(folder, logits_processors=given)


class NeverTheLast(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter(1, input_ids[:, -3:], -torch.inf)


class WrittenForVllm(transformers.LogitsProcessor):
    def __call__(self, input_ids: list[int], scores):
        return scores + 1e4 * (torch.arange(len(scores)) == 30 + len(input_ids))


class UnannotatedForVllm(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        scores[..., 30 + len(input_ids)] = 1e4
        return scores


class MisannotatedForVllm(transformers.LogitsProcessor):
    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor):
        scores[30 + len(input_ids)] = 1e4
        return scores


class AnnotatedAndRunsInBoth(transformers.LogitsProcessor):
    def __call__(self, input_ids: torch.LongTensor, scores):
        scores[..., 30 + len(input_ids)] = 1e4
        return scores


class CountsItsCalls(transformers.LogitsProcessor):
    def __init__(self):
        self.token, self.lock = 29, threading.Lock()  # which cannot be copied

    def __call__(self, ids, logits):
        self.token += 1
        logits[:, self.token] = 1e4
        return logits


class DeclaresTensors(transformers.LogitsProcessor):
    def __call__(self, input_ids: torch.LongTensor, scores):
        for row, ids in enumerate(input_ids):
            scores[row, 30 + len(ids) - len(IDS)] = 1e4
        return scores


class LoopsOverRows(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        for ids, row in zip(input_ids, scores, strict=False):
            row[30 + len(ids) - len(IDS)] = 1e4
        return scores


class InheritsNothing:
    def __call__(self, input_ids: torch.LongTensor, scores):
        scores[:, 30 + input_ids.shape[1] - len(IDS)] = 1e4
        return scores


@pytest.mark.parametrize(
    "kind",
    [
        *(WrittenForVllm, UnannotatedForVllm, MisannotatedForVllm, AnnotatedAndRunsInBoth),
        *(CountsItsCalls, DeclaresTensors, LoopsOverRows, InheritsNothing),
    ],
)
def test_a_class_is_called_in_the_form_that_it_was_written_for(llm, kind, caplog):
    assert tokens(run(llm, IDS, greedy(3, logits_processors=[kind()]))) == [30, 31, 32]
    assert ("gets a list" in caplog.text) == (kind in (UnannotatedForVllm, AnnotatedAndRunsInBoth))


def test_a_list_of_processors_settles_the_form(llm):
    wrapped = transformers.LogitsProcessorList([AnnotatedAndRunsInBoth()])
    assert tokens(run(llm, IDS, greedy(3, logits_processors=[wrapped]))) == [31] * 3  # the batch has one row


def test_transformers_processors_do_what_they_do_there(llm, reference):
    each = [
        transformers.NoRepeatNGramLogitsProcessor(1),
        transformers.RepetitionPenaltyLogitsProcessor(0.1),
        NeverTheLast(),
    ]
    for processors in map(transformers.LogitsProcessorList, (each[:1], each[1:])):
        settings = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        expected = reference.generate(torch.tensor([IDS]), logits_processor=processors, **settings)[
            0, len(IDS) :
        ].tolist()
        for given in (processors, [processors]):
            assert tokens(run(llm, IDS, greedy(30, logits_processors=given))) == expected
        assert expected != tiny.reference_greedy(reference, IDS, 30)
