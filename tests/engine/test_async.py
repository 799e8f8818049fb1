import asyncio
import logging
import threading

import pytest
import torch

from spanwise import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine, DryProcessor, RequestLogger
from spanwise.core.errors import EngineStoppedError
from spanwise.engine.output_stream import MAX_UNREAD_OUTPUTS
from spanwise.engine.stat_logger import StatLogger
from spanwise.engine.stats import SchedulerStats
from spanwise.sampling_params import RequestOutputKind
from tests.support.serving import slow, wait_for
from tests.support.tiny import greedy, random_ids, run, seeded, tokens

IDS = random_ids(40)
ENDLESS = greedy(None, logits_processors=[slow(0.01)])


@pytest.fixture
def engine(folder):
    args = AsyncEngineArgs(model=folder, dtype="float32", num_gpu_blocks_override=44, enable_log_requests=True)
    engine = AsyncLLMEngine.from_engine_args(args)
    yield engine
    if engine.is_running:
        core = engine._background.engine
        wait_for(lambda: not core.requests, seconds=3)
        assert core.scheduler.pool.held == 0
    engine.shutdown()


async def collect(outputs):
    return [output async for output in outputs]


def test_deltas_that_are_merged_for_a_slow_reader_lose_nothing(folder):
    engine = AsyncLLM(AsyncEngineArgs(model=folder, dtype="float32", return_sampling_mask=True))
    count = MAX_UNREAD_OUTPUTS + 8
    options = {"top_k": 3, "logprobs": 1, "hidden_states": "last", "attention_layers": [0], "attention_last": 1}

    async def read_late(kind):
        request = engine.input_processor.request("0", IDS, seeded(count, output_kind=kind, **options))
        with engine.submit([request]) as stream:
            stream.on_finished = (finished := asyncio.Event()).set
            await finished.wait()
            return [output.outputs[0] async for output in stream]

    (whole,), deltas = (asyncio.run(read_late(RequestOutputKind[kind])) for kind in ("FINAL_ONLY", "DELTA"))
    engine.shutdown()
    assert len(deltas) < len(whole.token_ids) == count
    assert [ids for delta in deltas for ids in delta.sampling_mask.token_ids] == whole.sampling_mask.token_ids
    assert [entry for delta in deltas for entry in delta.logprobs] == whole.logprobs
    torch.testing.assert_close(deltas[-1].hidden_states, whole.hidden_states)
    torch.testing.assert_close(deltas[-1].attentions, whole.attentions)


@pytest.mark.native
def test_streams_equal_the_offline_results_under_preemption(engine, llm):
    rows = engine.embed_tokens(random_ids(200))
    prompts = ["The keeper", IDS, {"prompt_embeds": rows}, {"parts": ["The", rows, IDS]}]
    params = seeded(150, output_kind=RequestOutputKind.DELTA)

    async def main():
        return await asyncio.gather(*(collect(engine.generate(p, params, str(at))) for at, p in enumerate(prompts)))

    for deltas, expected in zip(asyncio.run(main()), llm.generate(prompts, params), strict=True):
        assert [token for delta in deltas for token in tokens(delta)] == tokens(expected)
        assert "".join(delta.outputs[0].text for delta in deltas) == expected.outputs[0].text
    assert engine._background.engine.scheduler.preemptions > 0
    assert asyncio.run(collect(engine.generate(IDS, seeded(), "0")))[-1].outputs == run(llm, IDS, seeded()).outputs


@pytest.mark.parametrize("delay", [0, 0.1])
def test_abort_yields_a_last_output(engine, delay):
    async def main():
        task = asyncio.create_task(collect(engine.generate(IDS, ENDLESS, "long")))
        await asyncio.sleep(delay)
        await engine.abort(["long", "unknown"])
        return (await task)[-1]

    last = asyncio.run(main())
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")


def test_cancelling_or_abandoning_a_stream_stops_its_work(engine):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(collect(engine.generate(IDS, ENDLESS, "cancelled")), 0.1)
        async for _ in engine.generate(IDS, ENDLESS, "abandoned"):
            break

    asyncio.run(main())
    wait_for(lambda: not engine._background.engine.requests, seconds=3)


def test_a_bad_or_duplicate_request_harms_no_other(engine):
    async def main():
        stream = engine.generate(IDS, greedy(30, logits_processors=[slow(0.02)]), "taken")
        await anext(stream)
        for prompt, name, named in (([-1], "bad", "vocabulary"), (IDS, "taken", "in use")):
            with pytest.raises(ValueError, match=named):
                await collect(engine.generate(prompt, greedy(), name))
        return (await collect(stream))[-1]

    assert len(tokens(asyncio.run(main()))) == 30


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_a_processor_that_exits_ends_its_request_alone(engine, error):
    def leave(output_ids, logits):
        raise error

    async def main():
        other = engine.generate(IDS, ENDLESS, "other")
        await anext(other)
        (failed,) = await collect(engine.generate(IDS, greedy(logits_processors=[leave]), "a"))
        await engine.abort("other")
        return failed.outputs[0], (await collect(other))[-1].outputs[0]

    failed, other = asyncio.run(main())
    assert (failed.finish_reason, failed.stop_reason, other.finish_reason) == ("error", f"{error.__name__}: ", "abort")


def test_a_failed_step_fails_the_open_requests_and_the_engine_goes_on(engine, monkeypatch):
    monkeypatch.setattr(engine._background.engine.runner, "execute", lambda step: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        asyncio.run(collect(engine.generate(IDS, greedy(), "a")))
    monkeypatch.undo()
    assert asyncio.run(collect(engine.generate(IDS, greedy(), "a")))[-1].finished


def test_shutdown_fails_open_requests_and_ends_the_thread(engine):
    async def main():
        stream = engine.generate(IDS, ENDLESS, "open")
        await anext(stream)
        engine.shutdown()
        await collect(stream)

    with pytest.raises(RuntimeError, match="shut down"):
        asyncio.run(main())
    with pytest.raises(RuntimeError, match="stopped"):
        asyncio.run(engine.check_health())
    assert AsyncLLM is AsyncLLMEngine
    assert "spanwise-engine" not in [thread.name for thread in threading.enumerate()]


def test_a_front_end_submits_a_group_and_watches_the_engine(engine):
    finished, stat_logger = [], StatLogger()
    stat_logger.finished = lambda request: finished.append(request.id)
    engine.set_stat_logger(stat_logger)

    async def main():
        with engine.submit([engine.input_processor.request(name, IDS, ENDLESS) for name in "ab"]) as outputs:
            streaming = set()
            while len(streaming) < 2:
                streaming.add((await anext(outputs)).request_id)
            return engine.get_stats()

    stats = asyncio.run(main())
    assert (stats.num_running_reqs, stats.num_waiting_reqs) == (2, 0)
    assert 0 < stats.kv_cache_usage < 1
    wait_for(lambda: sorted(finished) == ["a", "b"], seconds=3)
    assert engine.health_problem is None
    engine.shutdown()
    assert (engine.health_problem, engine.get_stats()) == ("The engine was shut down.", SchedulerStats())


def test_requests_are_logged_with_shapes_and_never_values(engine, caplog):
    prompt = {"parts": [[5, 6], torch.full((3, 72), 0.125)]}
    with caplog.at_level(logging.INFO):
        asyncio.run(collect(engine.generate(prompt, greedy(1), "id")))
        RequestLogger(max_log_len=2).log_inputs("a\rb", "x\u2028y", [1, 2, 3], torch.zeros(4, 5), "two\nlines", None)
    assert "prompt_token_ids: [5, 6], prompt_embeds shape: [3, 72], params: SamplingParams(temp" in caplog.messages[-2]
    assert caplog.messages[-1] == (
        "Received request a\\rb: prompt: 'x\\u2028', prompt_token_ids: [1, 2], prompt_embeds shape: [4, 5], "
        "params: two\\nlines, lora_request: None."
    )


def test_dry_penalises_by_the_length_of_the_repeat(tokenizer):
    def penalties(context, **options):
        logits = DryProcessor(multiplier=2, base=3, **options)(context[:2], context[2:], torch.zeros(330))
        return {token: -float(logits[token]) for token in logits.nonzero().flatten().tolist()}

    context = [70, 71, 72, 73, 80, 71, 72, 74, 72, 75, 70, 71, 72]
    assert penalties(context) == {73: 6, 74: 2}
    assert penalties(context, allowed_length=3) == {73: 2}
    assert penalties(context, window=9) == {74: 2}
    assert penalties([None, 71, 72, 73, None, 71, 72]) == {73: 2}
    assert penalties(context, sequence_breakers=[tokenizer.decode(70)], tokenizer=tokenizer) == {73: 2, 74: 2}
    assert penalties([70] * 500)[70] > 1e20


def test_a_runner_that_dies_fails_every_request_and_stops_the_engine(engine, monkeypatch):
    background, closed = engine._background, threading.Event()

    def die(step):
        wait_for(lambda: not background._commands.empty() or len(background.engine.requests) == 2)
        raise EngineStoppedError("Rank 1 died.")

    monkeypatch.setattr(background.engine.runner, "execute", die)
    monkeypatch.setattr(background.engine.runner, "close", closed.set)

    async def main():
        streams = (collect(engine.generate(IDS, greedy(), name)) for name in "ab")
        return await asyncio.gather(*streams, return_exceptions=True)

    assert [repr(error) for error in asyncio.run(main())] == ["EngineStoppedError('Rank 1 died.')"] * 2
    assert engine.errored
    assert closed.wait(5)
