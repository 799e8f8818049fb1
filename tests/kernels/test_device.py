"""The engine on a GPU: where tensors lie, the cache's size, and graphs. A stand-in runs the portable kernels."""

import asyncio
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from spanwise import LLM, AsyncEngineArgs, AsyncLLM, DryProcessor
from spanwise.cache.capacity import GpuRoom, plan_capacity
from spanwise.cache.specs import Full
from spanwise.config import ModelShape
from spanwise.core.errors import EngineStoppedError, InvalidInputError
from spanwise.core.span import DeviceVectors
from spanwise.kernels import selection
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import name_of
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.kernels.triton import graphs
from spanwise.kernels.triton.backend import TritonKernels
from spanwise.options import EngineArgs
from spanwise.runner.distributed import group
from spanwise.runner.runner import ModelRunner
from spanwise.sampling_params import BeamSearchParams
from spanwise.utils import machine
from tests.support import families, stand_in, tiny
from tests.support.adapters import save_adapter
from tests.support.stand_in import GPU
from tests.support.tiny import greedy, load, random_ids, run, seeded, tokens

pytest.importorskip("triton")

DATA, IDS, CLOSE = Path(__file__).parents[1] / "data", random_ids(37), {"atol": 2e-4, "rtol": 1e-4}
EIGHT_BILLION = ModelShape(128256, 4096, (Full(8, 128),) * 32, 8192)
A_TOKEN = 32 * 8 * 128 * 2 * 2 + 4096 * 4


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.delenv("SPANWISE_KERNELS", raising=False)
    monkeypatch.setattr(
        selection, "_triton_kernels", lambda on_gpu, threads, allow_low_precision: ReferenceKernels(threads, GPU)
    )
    with stand_in.gpu(monkeypatch) as mode:
        yield mode


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "stand-in":
        request.getfixturevalue("gpu")


def on_both(folder, work, **options):
    """Does the work on the GPU and on the CPU, and checks that the results agree and are on the host."""
    ours, theirs = load(folder, **options), load(folder, device="cpu", **options)
    assert ours._engine.runner.memory.layers[0].memory.array.is_cuda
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
        {"logits_processors": [DryProcessor(allowed_length=1)], "logprobs": 0},
        {"structured_outputs": {"regex": "[a-m]{20}"}, "logprobs": 0},
    ],
    ids=["scores", "penalties", "masks", "processors", "dry", "grammar"],
)
def test_text(any_gpu, folder, options):
    def work(llm):
        result = run(llm, tiny.STORY, seeded(4, **options))
        entries = [*(result.prompt_logprobs or [None])[1:], *(e for output in result.outputs for e in output.logprobs)]
        return [{token: score.logprob for token, score in entry.items()} for entry in entries]

    on_both(folder, work)


def test_pooling(any_gpu, folder):
    on_both(folder, lambda llm: [result.outputs.embedding for result in llm.embed(["a", tiny.STORY], use_tqdm=False)])


def test_beams_and_hidden_states(any_gpu, folder):
    def work(llm):
        (found,) = llm.beam_search([IDS], BeamSearchParams(3, 4, ignore_eos=True))
        states = run(llm, IDS, greedy(2, hidden_states="all", hidden_layers=[1, -1])).outputs[0].hidden_states
        return [(beam.tokens, beam.cum_logprob) for beam in found.sequences], states

    on_both(folder, work)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation(any_gpu, folder, method):
    config = {"method": method} | ({"prompt_lookup_min": 1} if method == "ngram" else {"model": str(folder)})

    def work(llm):
        draft_ids = []
        llm._engine.stat_logger.speculated = lambda drafted, accepted: draft_ids.append(drafted)
        found = tokens(run(llm, IDS, greedy(8, allowed_token_ids=IDS[:3])))
        assert draft_ids
        return found

    on_both(folder, work, speculative_config=config)


def test_adapters(any_gpu, folder, reference, tmp_path):
    prompts, adapters = [{"prompt_token_ids": IDS}] * 2, [save_adapter(reference, tmp_path)[0], None]

    def work(llm):
        results = llm.generate(prompts, greedy(2, prompt_logprobs=0), lora_request=adapters, use_tqdm=False)
        return [(tiny.prompt_scores(result)[1:], tokens(result)) for result in results]

    on_both(folder, work)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("gpt2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
        ("gemma2", {"head_dim": 16, "sliding_window": 11}),
        ("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_other_families_and_the_fallback(any_gpu, tmp_path, family, config):
    model, llm = families.save(tmp_path, family, **config), families.start(tmp_path)
    assert llm._engine.runner.memory.layers[0].memory.array.is_cuda
    families.assert_equals_reference(llm, model)


def test_the_fallback_probes_a_mask_where_its_tensors_are(any_gpu, tmp_path, monkeypatch):
    def chunked(position_ids, **options):
        return transformers.masking_utils.create_chunked_causal_mask(**options)

    families.save(tmp_path, "olmo2")
    monkeypatch.setattr("transformers.models.olmo2.modeling_olmo2.create_causal_mask", chunked)
    with pytest.raises(ValueError, match="bidirectional, chunked"):
        families.start(tmp_path, hf_overrides={"attention_chunk_size": 500})


def test_an_encoder_with_a_classifier(any_gpu, tmp_path):
    families.save(tmp_path, "bert", transformers.AutoModelForSequenceClassification)

    def work(llm):
        return [result.outputs.probs for result in llm.classify([IDS, IDS[:5]], use_tqdm=False)]

    on_both(tmp_path, work, skip_tokenizer_init=True)


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_two_ranks_over_nccl(folder, reference, eager):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with load(folder, tensor_parallel_size=2, enforce_eager=eager, enable_prefix_caching=False) as llm:
        together = llm.generate([IDS, IDS[5:]], greedy(6, logprobs=1), use_tqdm=False)
        assert tiny.trace(together[0]) == tiny.trace(run(llm, IDS, greedy(6, logprobs=1)))
    assert tokens(together[0]) == tiny.reference_greedy(reference, IDS, 6)


@pytest.mark.gpu
def test_closing_gives_the_memory_back(folder):
    before = selection.select_kernels(True).gpu_bytes_held()
    with load(folder, kv_cache_memory_bytes=1 << 30) as llm:
        run(llm, IDS, greedy(2))
    assert torch.cuda.memory_reserved(GPU) - before < 100 << 20


def test_a_fault_on_the_gpu_stops_a_server(folder, monkeypatch):
    def fault(self, step):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(ModelRunner, "execute", fault)
    engine = AsyncLLM(AsyncEngineArgs(model=folder, num_gpu_blocks_override=44))
    with pytest.raises(EngineStoppedError, match="illegal memory access"):
        asyncio.run(anext(engine.generate("a", greedy(), "0")))
    assert not engine.is_running


def test_embeddings_stay_on_the_device_and_share_the_cache_with_those_from_the_host(
    any_gpu, folder, reference, monkeypatch
):
    llm, rows, seen, embed = (
        load(folder, max_num_batched_tokens=20),
        reference.model.embed_tokens.weight[IDS],
        [],
        ModelRunner.embed,
    )
    monkeypatch.setattr(
        ModelRunner, "embed", lambda self, inputs: embed(self, [seen.extend(each[0]) or each for each in inputs])
    )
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


def test_images(any_gpu):
    case, image = json.loads((DATA / "glm4v-tiny/case.json").read_text()), Image.open(DATA / "glm4v-tiny/case.png")
    prompt = {"prompt": case["prompt"], "multi_modal_data": {"image": image.convert("RGB")}}
    assert tokens(run(load(DATA / "glm4v-tiny"), prompt, greedy(3))) == case["token_ids"][:3]


def test_prithvi(any_gpu):
    case = load_file(DATA / "prithvi-tiny/case.safetensors")
    tile = {"pixel_values": case["pixel_values_small"].to(GPU), "location_coords": case["location_coords"]}
    on_both(DATA / "prithvi-tiny", lambda llm: llm.encode({"multi_modal_data": tile}, use_tqdm=False)[0].outputs.data)


def plan(weights=0, **options):
    args = EngineArgs("model", **options)
    return plan_capacity(args, EIGHT_BILLION, GpuRoom.of(args, *torch.cuda.mem_get_info(), weights))


@pytest.mark.parametrize(("share", "free", "gibibytes"), [(0.9, 64, 53.4), (0.5, 64, 21.4), (0.9, 30, 27.4)])
def test_the_cache_takes_what_is_left_of_its_share(monkeypatch, share, free, gibibytes):
    """Of 80 GiB, the weights hold 16 and a step is left 2.6."""
    with stand_in.gpu(monkeypatch, free << 30, 80 << 30):
        capacity = plan(16 << 30, gpu_memory_utilization=share)
    assert capacity.blocks * 16 * A_TOKEN == pytest.approx(gibibytes * 2**30, rel=0.005)
    assert capacity.max_num_batched_tokens == 2048


def test_a_cache_that_does_not_fit_is_refused(gpu):
    with pytest.raises(InvalidInputError, match=r"limited by gpu_memory_utilization=0\.2 with 6144 MiB free"):
        plan(gpu_memory_utilization=0.2)
    with pytest.raises(InvalidInputError, match=r"kv_cache_memory_bytes asks for .* 6144 MiB is available"):
        plan(kv_cache_memory_bytes=7 << 30)


def test_an_engine_has_a_share_of_its_own_and_divides_it_with_a_draft(gpu, folder, monkeypatch):
    def blocks(**options):
        return load(folder, kv_cache_memory_bytes=None, gpu_memory_utilization=0.14, **options)._engine.capacity.blocks

    alone = blocks()
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1 << 30)  # by another engine
    assert blocks() == alone
    assert blocks(speculative_config={"model": str(folder)}) == alone // 2


class RanksOnGpus:
    """Stands in for ranks elsewhere, of which the second has less room."""

    def __init__(self, args, loaded):
        self.listen = self.check = self.close = lambda: None

    def call(self, method, *arguments):
        return [GpuRoom(size << 20, 2 << 30) for size in (1200, 1100)] if method == "load" else [0, 0]


def test_ranks_size_the_cache_for_a_caller_with_no_gpu(folder, monkeypatch):
    monkeypatch.setattr(group, "Actors", RanksOnGpus)
    split = {"device": "cuda", "tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
    runner = LLM(folder, **split)._engine.runner
    args = EngineArgs("model", tensor_parallel_size=2)
    assert runner.capacity == plan_capacity(args, runner.loaded.shape, GpuRoom(1100 << 20, 2 << 30))

    monkeypatch.setattr(machine, "available_memory", lambda: 4 << 20)
    assert LLM(folder, kv_cache_memory_bytes=9 << 20, **split)._engine.capacity.blocks
    assert LLM(folder, **split)._engine.capacity.blocks == (2 << 20) // (16 * tiny.WIDTH * 4 + 64)


def test_a_wide_cache_is_bfloat16_unless_asked_otherwise(tmp_path):
    families.save(tmp_path, "gemma3_text", head_dim=16)
    options = {"dtype": "auto"}, {"dtype": "float32"}, {"dtype": "auto", "kv_cache_dtype": "float16"}
    chosen = [
        name_of(families.start(tmp_path, **each)._engine.runner.memory.layers[0].memory.array.dtype) for each in options
    ]
    assert chosen == ["bfloat16", "float32", "float16"]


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
    assert selection.select_kernels(True).on_gpu
    spoil(monkeypatch)
    with pytest.raises(InvalidInputError) as refusal:
        LLM(folder, device="cuda")
    with caplog.at_level(logging.WARNING):
        assert not selection.select_kernels(True).on_gpu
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
    script = "import sys, spanwise; spanwise.LLM(sys.argv[1]).generate('a'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, check=True)
    assert "spanwise.kernels.selection" in done.stdout
    assert not {"triton", "spanwise.kernels.triton"} & set(done.stdout.split())


def test_graphs_are_bucketed_padded_and_fed_through_fixed_buffers(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_PAGES", 6)
    seen, capture, kernels = [], stand_in.Recapture(gpu), TritonKernels(GPU, 1, True)
    padding = {"positions": 0, "offsets": -1}

    def forward(batch):
        x, positions, offsets = (part.array for part in (batch.embeddings, *batch.columns.values()))
        seen.append((x, batch))
        return [batch.embeddings, Buffer(x + batch.page_table.array[offsets, None] + positions[:, None])]

    with torch.inference_mode():
        replay = graphs.Graphs(forward, 2, padding, 7, GPU, capture)

    def step(rows, pages):
        x, columns = torch.randn(rows, 2).to(GPU), (range(rows), [len(pages) - 1] * rows, pages)
        positions, offsets, table = (np.array(own, np.int32) for own in columns)
        found = replay(kernels.batch(Buffer(x), {"positions": positions, "offsets": offsets}, table))
        expected = x + pages[-1] + torch.arange(rows, device=GPU)[:, None]
        assert_close([own.array for own in found], [x, expected], atol=0, rtol=0)
        return seen[-1]

    (x, batch), (_, again) = step(4, [1, 2]), step(3, [7, 8, 9])
    assert again is batch
    assert [column.array.tolist()[2:] for column in batch.columns.values()] == [[2, 0], [2, -1]]
    assert x[3].tolist() == [0, 0]
    assert [len(step(rows, [4])[0]) for rows in (1, 5, 7, 4)] == [1, 8, 8, 4]
    assert (capture.captures, capture.replays) == (3, 6)
    assert [len(step(*too_large)[0]) for too_large in ((9, [1]), (3, [1] * 7))] == [9, 3]
    assert (capture.captures, capture.replays) == (3, 6)
