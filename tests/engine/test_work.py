"""The engine's work and memory follow the job, and one request's cost stays its own."""

import asyncio
import gc
import io
import threading
import time
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from spanwise import AsyncEngineArgs, AsyncLLM, PoolingParams, SamplingParams, StructuredOutputsParams
from spanwise.engine.engine import Engine
from spanwise.engine.output_stream import MAX_UNREAD_OUTPUTS
from spanwise.prompts.media import image_processor
from spanwise.prompts.parser import Pair, TokenizeOptions
from spanwise.prompts.tokenizers import long_texts
from spanwise.readouts import guide
from spanwise.readouts.mask_queue import MaskQueue
from spanwise.readouts.sampling import FORKS_PER_STEP
from spanwise.runner.output import RunnerOutput
from spanwise.sampling_params import RequestOutputKind
from tests.models.test_vision import GLM, asking, noise, saved
from tests.support import tiny
from tests.support.serving import slow, wait_for
from tests.support.tiny import greedy, load, random_ids, run, seeded, tokens, trace

AMBIGUOUS = StructuredOutputsParams(grammar='start: e "."\ne: e e | /[a-z ]/')


@pytest.fixture
def engine(folder):
    engine = AsyncLLM(AsyncEngineArgs(model=folder, dtype="float32", kv_cache_memory_bytes=8 << 20))
    yield engine
    engine.shutdown()


@pytest.fixture
def rows_read(monkeypatch):
    """How many positions' states each step read."""
    counts, step, states = [], Engine.step, RunnerOutput.hidden_states
    monkeypatch.setattr(Engine, "step", lambda self: counts.append(0) or step(self))

    def counted(self, reads):
        counts[-1] += sum(len(positions) for _, positions in reads)
        return states(self, reads)

    monkeypatch.setattr(RunnerOutput, "hidden_states", counted)
    return counts


async def collect(outputs):
    return [output async for output in outputs]


def test_reading_cached_prompts_is_charged_to_the_budget(folder, rows_read):
    llm, prompts = load(folder, kv_cache_memory_bytes=64 << 20), [random_ids(512, seed) for seed in range(24)]
    llm.generate(prompts, greedy(0), use_tqdm=False)
    rows_read.clear()
    results = llm.generate(prompts, greedy(0, prompt_logprobs=1), use_tqdm=False)
    assert all(result.num_cached_tokens == 512 for result in results)
    assert (sum(rows_read), max(rows_read)) == (24 * 511, 511)
    rows_read.clear()
    llm.encode([*prompts, *([*ids, 5] for ids in prompts)], PoolingParams(task="token_embed"), use_tqdm=False)
    assert max(rows_read) <= 16 * 256 + 513


@pytest.mark.native
def test_samples_are_forked_a_few_at_a_time_and_each_is_what_its_seed_gives(folder):
    llm, count = load(folder, max_num_seqs=8), 5 * FORKS_PER_STEP
    engine, most, outputs = llm._engine, 0, []
    for output in engine.run([engine.input_processor.request("wide", [5, 6], seeded(2, n=count, logprobs=0))]):
        most = max(most, len(engine.scheduler.queue))
        assert [choice.index for choice in output.outputs] == list(range(count))
        outputs = output.outputs
    assert most <= 8 + FORKS_PER_STEP
    alone = llm.generate([[5, 6]] * count, [seeded(2, seed=7 + at, logprobs=0) for at in range(count)], use_tqdm=False)
    assert [choice.logprobs for choice in outputs] == [result.outputs[0].logprobs for result in alone]


@pytest.mark.native
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gpu_blocks_override": 5, "max_model_len": 64},
        {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}},
    ],
    ids=str,
)
@pytest.mark.parametrize("search", [{"n": 3}, {"n": 3, "use_beam_search": True, "temperature": 0}], ids=str)
def test_masks_on_another_thread_change_no_result(folder, monkeypatch, options, search):
    structures = [AMBIGUOUS, StructuredOutputsParams(regex="(ab){2,6}c"), StructuredOutputsParams(choice=["x"])]
    params = [
        SamplingParams(seed=1, max_tokens=14, logprobs=1, hidden_states="all", structured_outputs=each, **search)
        for each in structures
    ]

    def results(seconds):
        monkeypatch.setattr(guide, "COSTLY_MASK_SECONDS", seconds)
        monkeypatch.setattr("spanwise.engine.beam_request.SECONDS_PER_STEP", seconds)
        llm = load(folder, **options)
        found = llm.generate(["abab ab" * 3] * 3, params, use_tqdm=False)
        assert tiny.held_blocks(llm) == 0
        return [(trace(result), [output.finish_reason for output in result.outputs]) for result in found]

    later, calls = guide.Guide.advance_later, []
    monkeypatch.setattr(guide.Guide, "advance_later", lambda *arguments: calls.append(1) or later(*arguments))
    expected = results(99)
    assert not calls
    assert results(-1) == expected
    assert calls


@pytest.mark.parametrize("search", [{}, {"n": 2, "use_beam_search": True}], ids=str)
def test_a_costly_mask_delays_only_its_own_request(engine, monkeypatch, search):
    entered, release, advance = threading.Event(), threading.Event(), guide.Guide.advance

    def held(own, token):
        if threading.current_thread().name.startswith("spanwise-masks"):
            entered.set()
            release.wait(60)
        return advance(own, token)

    monkeypatch.setattr(guide, "COSTLY_MASK_SECONDS", -1)
    monkeypatch.setattr(guide.Guide, "advance", held)

    async def main():
        params = greedy(structured_outputs=StructuredOutputsParams(regex="[a-z]{99}"), **search)
        costly = asyncio.create_task(collect(engine.generate("a", params, "costly")))
        assert await asyncio.to_thread(entered.wait, 60)
        assert len(tokens((await collect(engine.generate("a", greedy(20), "plain")))[-1])) == 20
        await engine.abort("costly")
        assert (await costly)[-1].outputs[0].finish_reason == "abort"
        release.set()

    asyncio.run(main())
    assert engine._background.engine.scheduler.pool.held == 0


def test_grammars_take_turns_at_slow_masks():
    order, gate, (wide, other) = [], threading.Event(), (MaskQueue(), MaskQueue())
    masks = [wide.submit(lambda: order.append("wide") or (gate.wait(60) and time.sleep(0.01)), 1) for _ in range(99)]
    masks.append(other.submit(lambda: order.append("other"), 1))
    assert MaskQueue().submit(lambda: True, 0).result(30)  # a quicker one does not wait for these at all
    gate.set()
    masks[-1].result(60)
    assert order.index("other") < 50
    for mask in masks:
        mask.cancel()


def test_unread_deltas_are_joined_and_nothing_is_lost(engine, llm):
    params = seeded(400, n=2, logprobs=1, output_kind=RequestOutputKind.DELTA)

    async def main():
        stream = engine.generate("a", params, "unread")
        first = await anext(stream)
        await asyncio.to_thread(wait_for, lambda: not engine._background.engine.requests)
        return [first, *await collect(stream)]

    deltas = asyncio.run(main())
    assert len(deltas) <= MAX_UNREAD_OUTPUTS + 3
    for expected in run(llm, "a", params).outputs:
        own = [choice for delta in deltas for choice in delta.outputs if choice.index == expected.index]
        assert [token for choice in own for token in choice.token_ids] == expected.token_ids
        assert sum(len(choice.logprobs) for choice in own) == 400
        assert ("".join(choice.text for choice in own), own[-1].finish_reason) == (expected.text, "length")


def test_a_command_that_raises_answers(engine, monkeypatch):
    core = engine._background.engine
    for name, call in (("abort", lambda: engine.abort("a")), ("add", lambda: collect(engine.generate("a", None, "b")))):
        with monkeypatch.context() as patch:
            patch.setattr(core, name, lambda *_: 1 / 0)
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                asyncio.run(asyncio.wait_for(call(), 60))
    assert asyncio.run(collect(engine.generate("a", greedy(), "c")))[-1].finished


def test_nothing_that_was_running_at_a_reset_is_found_after_it(engine):
    ids, params = random_ids(40), greedy(60, prompt_logprobs=0, logits_processors=[slow(0.005)])

    async def main():
        stream = engine.generate(ids, params, "running")
        await anext(stream)
        await engine.reset_prefix_cache()
        (*_, last), pool = await collect(stream), engine._background.engine.scheduler.pool
        stale = set(pool._block_of)
        (*_, again) = await collect(engine.generate(ids + tokens(last), greedy(1), "again"))
        assert again.num_cached_tokens == 0
        assert len(set(pool._block_of) - stale) == 100 // 16  # none of its blocks is the old one, now or later

    asyncio.run(main())


@pytest.fixture(scope="module")
def shared(folder):
    return load(folder)


@pytest.fixture
def tokenised(shared, monkeypatch):
    lengths, tokenizer = [], shared.get_tokenizer()
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    return lengths


@pytest.mark.parametrize("form", ["text", "parts", "chat"])
def test_tokenising_stops_once_a_text_is_too_long(shared, tokenised, form):
    text = tiny.STORY * 40_000
    prompts = {"text": text, "parts": {"parts": [tiny.STORY * 9] * 4000}}
    with pytest.raises(ValueError, match="too long"):
        shared.chat([{"role": "user", "content": text}]) if form == "chat" else shared.generate(prompts[form])
    assert sum(tokenised) <= long_texts.WINDOW


@given(st.integers(0, 9), st.sampled_from(["left", "right"]), st.sampled_from([" ", ""]), st.integers(1, 699))
def test_a_long_text_is_truncated_as_if_it_was_tokenised_whole(shared, tokenizer, seed, side, space, keep):
    words = [*tiny.STORY.split(), "太阳系", "🌊", "\n"]
    text = space.join(words[at % len(words)] for at in random_ids(12_000, seed))
    options, whole = {"truncate_prompt_tokens": keep, "truncation_side": side}, tokenizer.encode(text)
    prompt = shared._engine.input_processor.request("id", text, greedy(1), 0, options).first.prompt
    assert prompt.token_ids == (whole[-keep:] if side == "left" else whole[:keep])


@pytest.mark.parametrize("keep", [100, 101])
def test_a_long_pair_is_truncated_as_if_it_was_tokenised_whole(shared, monkeypatch, keep):
    def read(*texts):
        return shared._engine.input_processor.parser.parse(
            Pair(*texts), TokenizeOptions(truncate_prompt_tokens=keep), 0
        ).token_ids

    texts = tiny.STORY * 2000, "太阳 xyz " * 4000
    found = read(*texts), read(*texts[::-1])
    monkeypatch.setattr(long_texts, "WINDOW", 1 << 30)
    assert found == (read(*texts), read(*texts[::-1]))


def test_concurrent_requests_may_share_an_image_that_is_not_loaded():
    engine = AsyncLLM(AsyncEngineArgs(model=GLM, kv_cache_memory_bytes=8 << 20))
    image = Image.open(io.BytesIO(saved(noise(600, 600))))

    async def main():
        return await asyncio.gather(*(collect(engine.generate(asking(image), greedy(2), name)) for name in "abcdef"))

    assert len({tuple(tokens(outputs[-1])) for outputs in asyncio.run(main())}) == 1
    engine.shutdown()


@pytest.mark.native
def test_a_batch_keeps_few_images_decoded_and_gives_the_same_results(tmp_path, monkeypatch):
    for seed in range(12):
        noise(40, 30, seed).save(tmp_path / f"{seed}.png")
    glm, params = load(GLM, allowed_local_media_path=str(tmp_path)), greedy(2, logprobs=0)
    expected = [trace(run(glm, asking(noise(40, 30, seed)), params)) for seed in range(12)]

    made, most, of_pixels = [], [0], image_processor.Tile.of_pixels

    def noting(pixels, adapter):
        made.append(weakref.ref(pixels))
        gc.collect(0)
        most[0] = max(most[0], sum(each() is not None for each in made))
        return of_pixels(pixels, adapter)

    monkeypatch.setattr(image_processor, "KEPT_BYTES", 30_000)
    monkeypatch.setattr(image_processor.Tile, "of_pixels", noting)
    glm.reset_prefix_cache()
    opened = [Image.open(tmp_path / f"{seed}.png") for seed in range(6)]
    sources = [*opened, *(f"file://{tmp_path}/{seed}.png" for seed in range(6, 12))]
    assert list(map(trace, glm.generate(list(map(asking, sources)), params))) == expected
    assert len(made) == 12 > 2 * most[0]
    assert all(image.tile for image in opened)  # the caller's objects hold no pixels either

    glm.reset_prefix_cache()
    spoil = greedy(1, logits_processors=[lambda _, logits: noise(40, 30).save(tmp_path / "7.png") or logits])
    with pytest.raises(ValueError, match="changed while"):
        glm.generate(list(map(asking, sources)), spoil)
    for image in opened:
        image.close()


@pytest.mark.parametrize("size", [(70_000, 1), (1, 70_000)])
def test_a_very_thin_image_is_refused_by_its_header(size):
    with pytest.raises(ValueError, match="65535 on a side"):
        load(GLM).generate(asking(saved(Image.new("1", size))))
