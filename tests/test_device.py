"""The engine on a stand-in GPU, behind the portable kernels: where tensors lie, the cache's size, and graphs."""

import json
import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import stand_in
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file
from stand_in import GPU
from tiny import greedy, load, random_ids, run, seeded, tokens
from torch.testing import assert_close

from spanwise import LLM
from spanwise.core.config import ModelShape
from spanwise.core.engine_args import EngineArgs
from spanwise.core.errors import InvalidInputError
from spanwise.core.spans import DeviceVectors
from spanwise.kernels import selection
from spanwise.kernels.interface import Batch
from spanwise.kernels.portable import PortableKernels
from spanwise.kernels.triton import graphs
from spanwise.runner.capacity import cache_dtype, plan_capacity
from spanwise.runner.runner import Runner

pytest.importorskip("triton")

DATA, IDS, CLOSE = Path(__file__).parent / "data", random_ids(37), {"atol": 2e-4, "rtol": 1e-4}
EIGHT_BILLION = ModelShape(128256, 4096, 32, 8, 128, 8192)


class PortableOnGpu(PortableKernels):
    device = GPU

    def pack(self, *arguments, **options):
        matrix = super().pack(*arguments, **options)
        return replace(
            matrix, weights=matrix.weights.to(GPU), bias=matrix.bias if matrix.bias is None else matrix.bias.to(GPU)
        )

    def batch(self, columns):
        return Batch(*(column.to(GPU) for column in super().batch(columns)))


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.delenv("SPANWISE_KERNELS", raising=False)
    monkeypatch.setattr(selection, "_triton_kernels", lambda device, threads, may_round: PortableOnGpu(threads))
    with stand_in.gpu(monkeypatch) as mode:
        yield mode


def on_both(folder, work, **options):
    """Does the work on the GPU and on the CPU, and checks that the results agree and are on the host."""
    ours, theirs = load(folder, **options), load(folder, device="cpu", **options)
    assert ours._engine.runner.cache.layers[0].is_cuda
    assert_close(work(ours), work(theirs), **CLOSE)


def test_the_stand_in_refuses_what_cuda_does(gpu):
    there, here = torch.ones(2, device="cuda"), torch.ones(2)
    for mistake in (lambda: there + here, lambda: torch.cat([here, there]), lambda: here[there.long()], there.numpy):
        with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
            mistake()
    assert (there * here[0])[here.long()].cpu().numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"n": 2, "top_k": 9, "top_p": 0.9, "logprobs": 3, "prompt_logprobs": 2},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1, "logprobs": 0},
        {"logit_bias": {5: 3}, "allowed_token_ids": [2, 5, 6, 7], "min_tokens": 2, "logprobs": 0},
        {"bad_words": ["the"], "logits_processors": [tiny.script([9, 8, 7, 6])], "logprobs": 0},
    ],
    ids=["scores", "penalties", "masks", "processors"],
)
def test_text(gpu, folder, options):
    def work(llm):
        result = run(llm, tiny.STORY, seeded(4, **options))
        entries = [*(result.prompt_logprobs or [None])[1:], *(e for output in result.outputs for e in output.logprobs)]
        return [{token: score.logprob for token, score in entry.items()} for entry in entries]

    on_both(folder, work)


def test_pooling(gpu, folder):
    on_both(folder, lambda llm: [result.outputs.embedding for result in llm.embed(["a", tiny.STORY], use_tqdm=False)])


def test_embeddings_stay_on_the_device_and_share_the_cache_with_those_from_the_host(
    gpu, folder, reference, monkeypatch
):
    llm, rows, seen, embed = (
        load(folder, max_num_batched_tokens=20),
        reference.model.embed_tokens.weight[IDS],
        [],
        Runner.embed,
    )
    monkeypatch.setattr(Runner, "embed", lambda self, spans: embed(self, [seen.append(span) or span for span in spans]))
    there = rows.to(GPU)
    first = run(llm, {"prompt_embeds": there}, greedy(3))
    assert [(type(span), span.rows.is_cuda) for span in seen[:2]] == [(DeviceVectors, True)] * 2
    assert tokens(first) == tiny.reference_greedy(reference, IDS, 3)
    assert run(llm, {"prompt_embeds": rows}, greedy(1)).num_cached_tokens == 32
    there[20, 0] += 1
    assert run(llm, {"prompt_embeds": there}, greedy(1)).num_cached_tokens == 16
    there[20, 0] = torch.nan
    with pytest.raises(InvalidInputError, match="holds NaN"):
        run(llm, {"prompt_embeds": there}, greedy(1))


def test_images(gpu):
    case, image = json.loads((DATA / "glm4v-tiny/case.json").read_text()), Image.open(DATA / "glm4v-tiny/case.png")
    prompt = {"prompt": case["prompt"], "multi_modal_data": {"image": image.convert("RGB")}}
    assert tokens(run(load(DATA / "glm4v-tiny"), prompt, greedy(3))) == case["token_ids"][:3]


def test_prithvi(gpu):
    case = load_file(DATA / "prithvi-tiny/case.safetensors")
    tile = {"pixel_values": case["pixel_values_small"].to(GPU), "location_coords": case["location_coords"]}
    on_both(DATA / "prithvi-tiny", lambda llm: llm.encode({"multi_modal_data": tile}, use_tqdm=False)[0].outputs.data)


@pytest.mark.parametrize(("share", "free", "gibibytes"), [(0.9, 64, 54), (0.5, 64, 22), (0.9, 30, 28)])
def test_the_cache_takes_what_is_left_of_its_share(monkeypatch, share, free, gibibytes):
    """Of 80 GiB, the weights hold 16 and a step is left 2."""
    with stand_in.gpu(monkeypatch, free << 30, 80 << 30, 16 << 30):
        capacity = plan_capacity(EngineArgs("model", gpu_memory_utilization=share), EIGHT_BILLION)
    a_token = 32 * 8 * 128 * 2 * 2 + 4096 * 4
    assert capacity.blocks * 16 * a_token == pytest.approx(gibibytes << 30, rel=0.005)
    assert capacity.token_budget == 2048


def test_a_cache_that_does_not_fit_is_refused(gpu):
    with pytest.raises(InvalidInputError, match=r"limited by gpu_memory_utilization=0\.2 with 6144 MiB free"):
        plan_capacity(EngineArgs("model", gpu_memory_utilization=0.2), EIGHT_BILLION)
    with pytest.raises(InvalidInputError, match=r"kv_cache_memory_bytes asks for .* 6144 MiB is available"):
        plan_capacity(EngineArgs("model", kv_cache_memory_bytes=7 << 30), EIGHT_BILLION)


def test_a_wide_cache_is_bfloat16_unless_asked_otherwise():
    wide, options = replace(EIGHT_BILLION, wide_cache=True), ({}, {"dtype": "float32"}, {"kv_cache_dtype": "float16"})
    chosen = [cache_dtype(EngineArgs("model", **each), wide) for each in options]
    assert chosen == [torch.bfloat16, torch.float32, torch.float16]


@pytest.mark.parametrize(
    ("spoil", "cause", "warns"),
    [
        (lambda patch: patch.setitem(sys.modules, "triton", None), "pip install '.[cuda]'", True),
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5)), "capability 7.5", True),
        (lambda patch: patch.setattr(selection, "_is_interpreted", lambda: True), "TRITON_INTERPRET", True),
        (lambda patch: patch.setattr(torch.cuda, "is_available", lambda: False), "finds no GPU", False),
        (lambda patch: patch.setattr(torch.version, "cuda", None), "built without CUDA", True),
        (lambda patch: patch.setenv("SPANWISE_KERNELS", "portable"), "SPANWISE_KERNELS is 'portable'", False),
    ],
)
def test_why_a_gpu_is_not_used_is_said(gpu, folder, monkeypatch, caplog, spoil, cause, warns):
    assert selection.select_kernels(True).device == GPU
    spoil(monkeypatch)
    with pytest.raises(InvalidInputError) as refusal:
        LLM(folder, device="cuda")
    with caplog.at_level(logging.WARNING):
        assert selection.select_kernels(True).device.type == "cpu"
    assert cause in str(refusal.value)
    assert (cause in caplog.text) == warns


def test_settings_that_cannot_work_are_refused(monkeypatch):
    monkeypatch.setenv("SPANWISE_KERNELS", "triton")
    with pytest.raises(InvalidInputError, match="set TRITON_INTERPRET=1"):
        selection.select_kernels(True, "cpu")
    monkeypatch.setenv("SPANWISE_BATCH_INVARIANT", "off")
    with stand_in.gpu(monkeypatch):
        with pytest.raises(InvalidInputError, match="SPANWISE_BATCH_INVARIANT"):
            selection.select_kernels(True)
        monkeypatch.setenv("SPANWISE_BATCH_INVARIANT", "0")
        assert not selection.select_kernels(True)._invariant


def test_the_cpu_imports_no_triton(folder):
    script = "import sys, spanwise; spanwise.LLM(sys.argv[1], device=sys.argv[2]).generate('a'); print(*sys.modules)"
    device = "cpu" if torch.cuda.is_available() else "auto"
    done = subprocess.run([sys.executable, "-c", script, folder, device], capture_output=True, text=True, check=True)
    assert "spanwise.kernels.selection" in done.stdout
    assert "triton" not in done.stdout


def test_graphs_are_bucketed_padded_and_fed_through_fixed_buffers(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_PAGES", 6)
    seen, capture = [], stand_in.Recapture(gpu)

    def forward(x, batch):
        seen.append((x, batch))
        return [x, x + batch.pages[batch.tables, None] + batch.positions[:, None]]

    with torch.inference_mode():
        replay = graphs.Graphs(forward, 2, 7, GPU, capture)

    def step(rows, pages):
        x, own = torch.randn(rows, 2).to(GPU), list(range(rows))
        batch = PortableOnGpu(1).batch([own, own, own, own, [len(pages) - 1] * rows, own, pages])
        assert_close(replay(x, batch), [x, x + pages[-1] + batch.positions[:, None]], atol=0, rtol=0)
        return seen[-1]

    (x, batch), (_, again) = step(4, [1, 2]), step(3, [7, 8, 9])
    assert again is batch
    assert [column.tolist()[2:] for column in batch[:-1]] == [[2, 0], [2, 0], [2, -1], [2, 0], [2, -1], [2, -1]]
    assert x[3].tolist() == [0, 0]
    assert [len(step(rows, [4])[0]) for rows in (1, 5, 7, 4)] == [1, 8, 8, 4]
    assert (capture.captures, capture.replays) == (3, 6)
    assert [len(step(*too_large)[0]) for too_large in ((9, [1]), (3, [1] * 7))] == [9, 3]
    assert (capture.captures, capture.replays) == (3, 6)
