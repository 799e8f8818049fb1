"""Speculation saves steps, and changes nothing else."""

import math
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from spanwise import InvalidInputError
from spanwise.engine.speculation import copy_runner
from spanwise.engine.speculation.config import SpeculativeConfig
from spanwise.engine.speculation.ngram import Lookup
from spanwise.engine.speculation.step_costs import StepCosts
from spanwise.engine.stat_logger import StatLogger
from spanwise.kernels.selection import PORTABLE
from spanwise.runner.output import RunnerOutput
from spanwise.utils import machine
from tests.cache.test_hybrid_models import MODELS
from tests.engine.test_matrix import GLM
from tests.loading.test_quantisation import save_quantised
from tests.support import families, gguf_files, tiny
from tests.support.adapters import save_adapter
from tests.support.tiny import greedy, held_blocks, load, random_ids, run, script, seeded, tokens, trace

IDS = random_ids(70)
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
SELF = {"method": "self"}
COPY_ALONE = SELF | {"prompt_lookup_min": 32}


class Tally(StatLogger):
    def __init__(self, llm):
        self.checks, llm._engine.stat_logger = [], self

    def speculated(self, drafted, accepted):
        self.checks.append((drafted, accepted))

    @property
    def accepted(self):
        return sum(accepted for _, accepted in self.checks)

    @property
    def drafted(self):
        return sum(drafted for drafted, _ in self.checks)


@pytest.fixture(scope="module")
def similar(folder, tmp_path_factory):
    """A draft that is often right, and often wrong."""
    path = shutil.copytree(folder, tmp_path_factory.mktemp("draft") / "model")
    noise, weights = torch.Generator().manual_seed(0), load_file(path / "model.safetensors")
    weights["lm_head.weight"] += torch.randn(weights["lm_head.weight"].shape, generator=noise) * 0.04
    save_file(weights, path / "model.safetensors")
    return path


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """A model whose weights are small enough for rounding to change few of its tokens."""
    tiny.save_model(path := tmp_path_factory.mktemp("calm"), initializer_range=0.03)
    return path


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """What the method "self" is told that its passes took, so that no test depends on the machine's speed."""
    seconds, record = {"pass": 0.05, "row": 0.001}, StepCosts.record
    monkeypatch.setattr(
        StepCosts,
        "record",
        lambda self, drafted, _, passes: record(
            self, drafted, 1 + drafted * seconds["row"], [seconds["pass"]] * len(passes)
        ),
    )
    return seconds


@pytest.fixture
def passes(monkeypatch):
    """The runs of each pass of an int4 copy."""
    seen, inputs = [], copy_runner.batch_inputs
    monkeypatch.setattr(copy_runner, "batch_inputs", lambda runs, *rest: seen.append(runs) or inputs(runs, *rest))
    return seen


@pytest.mark.native
@pytest.mark.parametrize("method", ["ngram", "draft_model", "self"])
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
    config = {"ngram": NGRAM, "draft_model": {"model": similar}, "self": SELF}[method]
    fast = load(folder, speculative_config=config, **limits)
    tally, prompts = Tally(fast), [IDS, {"prompt_embeds": llm.embed_tokens(IDS[:9])}, IDS[:33], "abc"]
    expected = llm.generate(prompts, params, use_tqdm=False)
    for _ in range(2):  # the second time reads what the first left in the cache
        results = fast.generate(prompts, params, use_tqdm=False)
        assert list(map(trace, results)) == list(map(trace, expected))
        assert results[-1].outputs == expected[-1].outputs
    assert (3 if method == "self" else 10) < tally.accepted < tally.drafted  # it rests on masked text
    assert held_blocks(fast) == 0
    assert method != "draft_model" or not fast._engine.speculator.proposer.scheduler.pool.held


def test_a_copy_takes_a_step_and_a_matmul_for_several_tokens_and_is_cached(folder, monkeypatch):
    llm, seen, matmuls = load(folder, speculative_config=NGRAM), [], []
    logits, copied = RunnerOutput.logits, list(range(100, 161))
    monkeypatch.setattr(RunnerOutput, "logits", lambda self, x, *own: matmuls.append(len(x)) or logits(self, x, *own))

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
    assert 0 < tally.drafted <= 18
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
        (SELF | {"model": "a"}, "model does not apply"),
        (SELF | {"quantization": "int8"}, "quantization does not apply"),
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


def copy_of(llm):
    return llm._engine.speculator.proposer._runner._forward.loaded


def matrix_pairs(llm):
    return list(zip(copy_of(llm).registry.matrices, llm._engine.runner.loaded.registry.matrices, strict=True))


def unrounded(llm):
    """Gives its copy the exact weights, so that any rejection shows a fault."""
    for own, twin in matrix_pairs(llm):
        own.share(twin)
    return llm


@pytest.mark.native
@pytest.mark.parametrize("params", [greedy(60), seeded(60, top_p=0.9)], ids=["greedy", "seeded"])
@pytest.mark.parametrize("kind", ["ids", "embeddings"])
def test_the_copy_reads_the_targets_cache_and_computes_no_prompt(llm, folder, passes, kind, params):
    fast = unrounded(load(folder, speculative_config=COPY_ALONE))
    tally, prompt = Tally(fast), IDS if kind == "ids" else {"prompt_embeds": llm.embed_tokens(IDS)}
    assert tokens(run(fast, prompt, params)) == tokens(run(llm, prompt, params))
    assert tally.accepted == tally.drafted > 35
    assert min(own.start for runs in passes for own in runs) == len(IDS)
    assert sum(own.length for runs in passes for own in runs) == tally.drafted


@pytest.mark.native
def test_the_copy_sees_an_image_and_shares_the_tower_and_the_embeddings():
    plain, fast = load(GLM), load(GLM, speculative_config=COPY_ALONE)
    copy, pairs = copy_of(fast), matrix_pairs(fast)
    shared = [own for own, twin in pairs if own.matrix is twin.matrix]
    assert shared == [own for own, _ in pairs if own is copy.model.embedding or not own.use]
    assert 1 < len(shared) < len(pairs)
    assert copy.tokenizer is fast._engine.runner.loaded.tokenizer
    tally = Tally(unrounded(fast))
    prompt = {"prompt": "What?", "multi_modal_data": {"image": Image.open(GLM / "case.png")}}
    assert trace(run(fast, prompt, greedy(30, logprobs=1))) == trace(run(plain, prompt, greedy(30, logprobs=1)))
    assert tally.accepted == tally.drafted > 15


@pytest.mark.native
def test_the_copy_applies_each_requests_adapter(llm, folder, reference, tmp_path):
    adapter, _ = save_adapter(reference, tmp_path, lora_alpha=16)
    fast, params = unrounded(load(folder, speculative_config=COPY_ALONE)), greedy(40, logprobs=0)
    tally, tuned = Tally(fast), run(llm, IDS, params, lora_request=adapter)
    results = fast.generate([IDS, IDS], params, lora_request=[None, adapter], use_tqdm=False)
    assert list(map(trace, results)) == [trace(run(llm, IDS, params)), trace(tuned)]
    assert tokens(results[0])[:3] != tokens(tuned)[:3]
    assert tally.accepted == tally.drafted > 50


@pytest.fixture(scope="module", params=["llama", "lfm2", "only convolutions", "gemma", "only windows"])
def hybrid(request, tmp_path_factory):
    """A checkpoint, requests that fork and share prefixes, and their results with no cache and no speculation."""
    family, config = MODELS.get(request.param, ("llama", {}))
    families.save(path := tmp_path_factory.mktemp("hybrid"), family, **config)
    plain, read = families.start(path, enable_prefix_caching=False), {"logprobs": 1, "hidden_states": "all"}
    pairs = [
        (IDS, greedy(45, **read)),
        (IDS[:39], seeded(30, n=3, temperature=0.1, **read)),
        ({"prompt_embeds": plain.embed_tokens(IDS[:15])}, greedy(40, allowed_token_ids=list(range(250)), **read)),
        (IDS[:48], greedy(30, frequency_penalty=0.2, **read)),
    ]
    results = [run(plain, *pair) for pair in pairs]
    later = IDS + tokens(results[0]), greedy(5, prompt_logprobs=0, **read)
    return path, *zip(*pairs, strict=True), list(map(trace, results)), later, trace(run(plain, *later))


@pytest.mark.native
@pytest.mark.parametrize("is_tight", [False, True], ids=["roomy", "preempted"])
def test_nothing_that_the_copy_writes_reaches_a_result_or_the_prefix_cache(hybrid, is_tight):
    path, prompts, params, expected, later, expected_later = hybrid
    limits = {"num_gpu_blocks_override": 9, "max_model_len": 130} if is_tight else {}
    fast = families.start(path, max_num_batched_tokens=40, speculative_config=SELF, **limits)
    tally = Tally(fast)
    for _ in range(2):
        assert list(map(trace, fast.generate(list(prompts), params, use_tqdm=False))) == expected
    assert 0 < tally.accepted < tally.drafted
    assert (fast._engine.scheduler.preemptions > 0) == is_tight
    assert trace(result := run(fast, *later)) == expected_later
    assert is_tight or result.num_cached_tokens == 112
    assert held_blocks(fast) == 0


@pytest.mark.native
def test_the_copy_follows_each_forks_windows_and_recurrent_state(hybrid):
    path, prompts, params, expected, *_ = hybrid
    tally = Tally(fast := unrounded(families.start(path, max_num_batched_tokens=40, speculative_config=COPY_ALONE)))
    assert list(map(trace, fast.generate(list(prompts[:2]), params[:2], use_tqdm=False))) == expected[:2]
    assert tally.accepted == tally.drafted > 60


@pytest.mark.native
def test_a_copy_that_fills_the_cache_with_nan_changes_nothing(hybrid, passes, monkeypatch):
    path, prompts, params, expected, later, expected_later = hybrid
    fast = families.start(path, max_num_batched_tokens=40, speculative_config=SELF)
    runner = fast._engine.speculator.proposer._runner
    forward = runner._forward

    def poisoned(embeddings, *rest):
        runner.kernels.download(embeddings)[:] = math.nan
        return forward(embeddings, *rest)

    monkeypatch.setattr(runner, "_forward", poisoned)
    assert list(map(trace, fast.generate(list(prompts), params, use_tqdm=False))) == expected
    assert trace(run(fast, *later)) == expected_later
    assert passes


@pytest.mark.native
def test_an_abort_a_cache_reset_and_an_interrupt_in_the_copy_leave_nothing_behind(llm, folder, monkeypatch):
    fast, params = load(folder, speculative_config=SELF), greedy(40, logprobs=0)
    engine, expected = fast._engine, trace(run(llm, IDS, params))
    engine.add(*(engine.input_processor.request(name, IDS, params) for name in "ab"))
    for _ in range(3):
        engine.step()
    engine.abort("a")
    engine.forget_prefixes()
    while engine.requests:
        outputs = engine.step()
    assert trace(outputs[0]) == expected
    assert held_blocks(fast) == 0
    assert not engine.speculator.proposer._histories

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(copy_runner, "_confidence", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(fast, IDS, params)
    assert trace(run(fast, IDS, params)) == expected
    assert held_blocks(fast) == 0


def test_a_long_match_takes_no_draft_pass(folder, passes):
    llm, copied = load(folder, speculative_config=SELF), list(range(100, 220))
    tally = Tally(llm)
    run(llm, copied, greedy(120, logits_processors=[script(copied)]))
    assert tally.checks.count((15, 15)) >= 5
    assert max(own.start for runs in passes for own in runs) < len(copied) + 20


@pytest.mark.native
def test_a_draft_pass_checks_looked_up_tokens_and_so_draws_several(llm, folder, passes, monkeypatch):
    expected, fast = tokens(run(llm, IDS, seeded(60))), unrounded(load(folder, speculative_config=SELF))
    tally, guesses = Tally(fast), [token if at % 5 else 0 for at, token in enumerate(expected)]

    def follow(self, output_ids):
        self.matched, self.made = 3, len(output_ids)

    monkeypatch.setattr(Lookup, "follow", follow)
    monkeypatch.setattr(Lookup, "continuation", lambda self, count: guesses[self.made :][:count])
    monkeypatch.setattr("spanwise.engine.speculation.self_draft._Draft.finish", lambda *_: 0)
    assert tokens(run(fast, IDS, seeded(60))) == expected
    assert tally.accepted == tally.drafted > 1.5 * len(passes)


@pytest.mark.native
def test_less_confidence_gives_shorter_drafts(folder, clock, monkeypatch):
    clock["pass"], longest = 0.2, []
    for confidence in (0.3, 1):
        monkeypatch.setattr(copy_runner, "_confidence", lambda *_, own=confidence: own)
        tally = Tally(llm := unrounded(load(folder, speculative_config=COPY_ALONE)))
        run(llm, IDS, greedy(60))
        longest.append(max(drafted for drafted, _ in tally.checks))
    assert longest[0] == 1
    assert longest[1] > 5


@pytest.mark.native
@pytest.mark.parametrize("cause", ["slow passes", "slow rows", "wrong tokens"])
def test_the_copy_rests_while_it_cannot_win_and_comes_back(folder, clock, passes, cause):
    llm = unrounded(load(folder, speculative_config=COPY_ALONE))
    clock |= {"pass": 0.35} | {"slow passes": {"pass": 1}, "slow rows": {"row": 0.9}}.get(cause, {})
    forced = [script(list(range(300, 100, -1)))] if cause == "wrong tokens" else []
    run(llm, IDS[:9], greedy(200, logits_processors=forced))
    assert 0 < len(passes) <= 14
    clock |= {"pass": 0.05, "row": 0.001}
    run(llm, IDS[:9], greedy(400))
    passes.clear()
    run(llm, IDS[:9], greedy(60))
    assert len(passes) > 30


@pytest.mark.native
def test_early_misses_do_not_end_a_sequences_drafts(folder, clock):
    def swerve(output_ids, logits):
        logits[9 + len(output_ids)] += 1e9 * (len(output_ids) < 3)
        return logits

    clock["pass"] = 0.55
    tally = Tally(llm := unrounded(load(folder, speculative_config=COPY_ALONE)))
    run(llm, IDS, greedy(100, logits_processors=[swerve]))
    assert tally.checks[0][1] == 0
    assert tally.accepted > 35


def test_a_batch_shares_one_tile_of_rows(folder, monkeypatch):
    llm, rows = load(folder, speculative_config=SELF), []
    execute = llm._engine.runner.execute
    monkeypatch.setattr(
        llm._engine.runner, "execute", lambda step: rows.append(sum(own.length for own in step.runs)) or execute(step)
    )
    llm.generate([[5], [6], [7], [8]], greedy(60, logits_processors=[script([9] * 60)]), use_tqdm=False)
    assert max(rows) == 16


def test_costs_are_ratios_of_adjacent_times_and_ignore_a_stall(monkeypatch):
    monkeypatch.undo()
    costs = StepCosts()
    for speed in (1, 1, 3, 3):  # the machine slows down
        costs.record(0, 2 * speed, [])
        costs.record(4, 2.8 * speed, [0.5 * speed] * 4)
    costs.record(0, 6, [])
    costs.record(4, 99, [99] * 4)
    assert (costs.overhead, costs.row, costs.draft_pass) == pytest.approx((0.2, 0.05, 0.25))
    assert costs.best_rate(1, [0.3], 15) == 1
    assert costs.best_rate(1, [0.8], 15) == pytest.approx((1 + 0.8 + 0.8**2 + 0.8**3) / (1.2 + 3 * 0.3))


def test_a_costly_second_row_does_not_rule_out_long_drafts(monkeypatch):
    monkeypatch.undo()
    costs = StepCosts()
    for _ in range(4):
        costs.record(0, 1, [])
        costs.record(1, 1.2, [0.45])
    assert costs.best_rate(1, [0.9], 15) > 1.3


@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"model_impl": "transformers"}, {"enforce_eager": True}, {"dtype": "auto"}, "portable"],
    ids=str,
)
def test_other_targets_have_a_copy_too(calm, options, monkeypatch):
    if options == "portable":
        monkeypatch.setenv("SPANWISE_KERNELS", PORTABLE)
        options = {}
    plain, fast = families.start(calm, **options), families.start(calm, speculative_config=COPY_ALONE, **options)
    tally = Tally(fast)
    assert tokens(run(fast, IDS, greedy(24))) == tokens(run(plain, IDS, greedy(24)))
    assert tally.accepted >= 8


@pytest.mark.native
def test_a_gguf_file_has_a_copy_unless_it_is_as_small(tokenizer, tmp_path):
    model = tiny.save_model(tmp_path, hidden_size=96, intermediate_size=128, initializer_range=0.03)
    for kind in ("Q8_0", "Q4_0"):
        tensors = gguf_files.tensors_of(model, "llama", lambda _, own=kind: gguf_files.TYPE[own])
        gguf_files.write_llama(tmp_path / f"{kind}.gguf", model, tokenizer, tensors=tensors)
    tally = Tally(fast := load(tmp_path / "Q8_0.gguf", speculative_config=COPY_ALONE))
    assert tokens(run(fast, IDS, greedy(24))) == tokens(run(load(tmp_path / "Q8_0.gguf"), IDS, greedy(24)))
    assert tally.accepted >= 8
    with pytest.raises(InvalidInputError, match=r"already about as small: load it in 8 or 16 bits"):
        load(tmp_path / "Q4_0.gguf", speculative_config=SELF)


@pytest.mark.native
def test_an_integer_checkpoint_has_a_copy_unless_it_is_as_small(tmp_path):
    save_quantised(tmp_path / "8", "gptq-v2")
    tally = Tally(fast := families.start(tmp_path / "8", speculative_config=COPY_ALONE))
    assert tokens(run(fast, IDS, greedy(24))) == tokens(run(families.start(tmp_path / "8"), IDS, greedy(24)))
    assert tally.accepted > 0
    save_quantised(tmp_path / "4", "gptq")
    with pytest.raises(InvalidInputError, match="already about as small"):
        families.start(tmp_path / "4", speculative_config=SELF)


def test_a_copy_that_cannot_work_is_refused_with_its_remedy(folder, tmp_path, monkeypatch):
    with pytest.raises(InvalidInputError, match="quantization is already 'int4': leave that out"):
        load(folder, speculative_config=SELF, quantization="int4")
    with pytest.raises(InvalidInputError, match="ranks: leave tensor_parallel_size out"):
        load(folder, speculative_config=SELF, tensor_parallel_size=2)
    families.save(tmp_path, "mixtral", num_local_experts=2)
    with pytest.raises(InvalidInputError, match=r"fallback cannot quantise all of .*: name a draft model"):
        families.start(tmp_path, speculative_config=SELF, model_impl="transformers")
    rooms = iter([1 << 30, 1000])
    monkeypatch.setattr(machine, "available_memory", lambda: next(rooms))
    with pytest.raises(InvalidInputError, match=r"The int4 copy of .* needs .*: use more memory"):
        load(folder, speculative_config=SELF)
