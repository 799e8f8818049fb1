"""The engine as a whole: bit-identity, interruption and lifetime."""

import gc
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import spanwise
from spanwise.kernels.cpu.library import Library
from tests.support import tiny
from tests.support.tiny import greedy, held_blocks, load, random_ids, run, seeded, tokens, trace

LONG = random_ids(290)


def mixed_requests(llm):
    everything = {"logprobs": 2, "prompt_logprobs": 2, "hidden_states": "all"}
    return [
        (LONG, seeded(20, **everything)),
        (llm.embed_tokens(LONG[:100]), seeded(20, n=3, top_p=0.9, frequency_penalty=0.5, **everything)),
        ({"parts": [LONG[:40], llm.embed_tokens(LONG[40:50]), "text"]}, greedy(25, **everything)),
        (LONG[:64], seeded(9, top_k=5, hidden_layers=[1], **everything)),
        ([5], seeded(30, **everything)),
    ]


@pytest.fixture(scope="module", params=["float32", "auto"])
def alone(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    tiny.save_model(folder, dtype=torch.bfloat16)
    tiny.save_tokenizer(folder, tiny.byte_level_tokenizer())
    llm = load(folder, dtype=request.param, enable_prefix_caching=False)
    return folder, request.param, [trace(run(llm, *request)) for request in mixed_requests(llm)]


@pytest.mark.native
@pytest.mark.parametrize(
    ("threads", "options"),
    [
        (2, {}),
        (1, {"enforce_eager": True}),
        (3, {"max_num_batched_tokens": 7}),
        (5, {"max_num_batched_tokens": 1000, "block_size": 48}),
        (2, {"max_num_seqs": 1}),
        (2, {"num_gpu_blocks_override": 20, "max_num_batched_tokens": 50}),
    ],
    ids=str,
)
def test_results_are_bit_identical(alone, monkeypatch, threads, options):
    folder, dtype, expected = alone
    monkeypatch.setenv("SPANWISE_NUM_THREADS", str(threads))
    llm = load(folder, dtype=dtype, **options)
    prompts, params = zip(*mixed_requests(llm), strict=True)
    for priority in ([0, 0, 0, 0, 0], [4, 3, 2, 1, 0]):  # the second time, the cache is warm
        assert [trace(result) for result in llm.generate(prompts, params, priority=priority)] == expected
    assert held_blocks(llm) == 0


@pytest.mark.native
@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16], ids=str)
def test_the_default_dtype_changes_no_result(alone, default):
    folder, dtype, expected = alone
    torch.set_default_dtype(default)
    try:
        llm = load(folder, dtype=dtype)
        assert [trace(run(llm, *request)) for request in mixed_requests(llm)] == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_autograd_mode_does_not_matter(folder, llm):
    with torch.inference_mode():
        made_inside = load(folder)
        inside = tokens(run(llm, LONG, greedy()))
    assert (
        tokens(run(made_inside, LONG, greedy(n=1, logit_bias={5: 0.0}))) == inside == tokens(run(llm, LONG, greedy()))
    )


@pytest.mark.native
def test_a_forward_pass_is_one_native_call(llm, monkeypatch):
    calls, native = [], Library.run
    monkeypatch.setattr(Library, "run", lambda self, *arguments: calls.append(native(self, *arguments)))
    run(llm, [5, 6], greedy(4))
    assert len(calls) == 4 * 4  # the embedding, the pass, the LM head and the draw


def test_priorities_decide_who_finishes_first(folder):
    results = load(folder, max_num_seqs=1).generate([[5], [6], [7]], greedy(), priority=[1, 2, 0])
    order = sorted(results, key=lambda result: result.metrics.finished_time)
    assert [result.prompt_token_ids for result in order] == [[7], [5], [6]]


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_an_abort_ends_every_choice_and_harms_no_other_request(llm, steps):
    engine = llm._engine
    for name in ("aborted", "kept"):
        engine.add(engine.input_processor.request(name, LONG, seeded(n=2, prompt_logprobs=0)))
    with pytest.raises(ValueError, match="in use"):
        engine.add(engine.input_processor.request("kept", LONG, greedy()))
    for _ in range(steps):
        engine.step()
    last = engine.abort("aborted")
    assert (last.finished, [output.finish_reason for output in last.outputs]) == (True, ["abort"] * 2)
    assert engine.abort("aborted") is None
    while engine.requests:
        outputs = engine.step()
    assert tokens(outputs[0]) == tokens(run(llm, LONG, seeded()))


def test_an_interrupt_at_any_line_leaves_the_engine_usable(folder):
    llm, package = load(folder, max_num_batched_tokens=20), str(Path(spanwise.__file__).parent)
    prompts, params = [LONG[:40], LONG[:37]], seeded(3, n=2, prompt_logprobs=0)
    expected = [tokens(result) for result in llm.generate(prompts, params)]

    def generate_until(limit):
        lines = 0

        def tracer(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            if lines == limit:
                raise KeyboardInterrupt
            return tracer if frame.f_code.co_filename.startswith(package) else None

        llm.reset_prefix_cache()
        sys.settrace(tracer)
        try:
            llm.generate(prompts, params, use_tqdm=False)
        finally:
            sys.settrace(None)
        return lines

    for limit in random.Random(0).sample(range(1, generate_until(-1) - 50), 150):
        with pytest.raises(KeyboardInterrupt):
            generate_until(limit)
        assert held_blocks(llm) == 0
        assert [tokens(result) for result in llm.generate(prompts, params, use_tqdm=False)] == expected


def test_threads_may_share_an_engine(llm):
    def ask(keep):
        return run(llm, tiny.STORY * 3, greedy(truncate_prompt_tokens=keep))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ask, [None, 5, None, 9] * 3))
    alone = [ask(keep) for keep in [None, 5, None, 9] * 3]
    assert [(r.prompt_token_ids, tokens(r)) for r in results] == [(r.prompt_token_ids, tokens(r)) for r in alone]


def test_closing_frees_everything_without_waiting_for_the_collector(folder):
    gc.disable()
    try:
        with load(folder) as llm:
            result = run(llm, LONG, greedy(hidden_states="last", prompt_logprobs=0))
            runner = llm._engine.runner
            owned = [weakref.ref(part) for part in (runner.memory, runner.loaded.model, runner.loaded.kernels)]
            del runner
        assert [part() for part in owned] == [None] * 3
    finally:
        gc.enable()
    assert result.outputs[0].hidden_states.shape == (tiny.WIDTH,)
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


@pytest.mark.native
def test_one_openmp_runtime_is_mapped_and_transformers_is_not_imported(folder):
    code = (
        "import re, sys, torch; from spanwise import LLM;"
        "LLM(sys.argv[1]).chat([{'role': 'user', 'content': 'Hi'}]);"
        "runtimes = set(re.findall(r'/\\S*lib[gi]?omp\\S*', open('/proc/self/maps').read()));"
        "print(len(runtimes), 'transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "1 False\n"


def test_vllms_import_paths():
    from spanwise.entrypoints.logger import RequestLogger
    from spanwise.inputs import TokensPrompt
    from spanwise.lora.request import LoRARequest
    from spanwise.outputs import RequestOutput
    from spanwise.sampling_params import SamplingParams
    from spanwise.v1.engine.async_llm import AsyncLLM

    exported = {getattr(spanwise, name) for name in spanwise.__all__}
    assert {AsyncLLM, RequestLogger, TokensPrompt, LoRARequest, RequestOutput, SamplingParams} <= exported
