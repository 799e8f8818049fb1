"""The Triton kernels against the portable ones, and against themselves under other batches.

test_triton.py runs this file in a process of its own, as Triton's interpreter is chosen for a whole process. There a
GPU is stood in for, so that a tensor in the wrong place fails. `make test-gpu` runs it on a real one.
"""

import contextlib
import json
import math
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from spanwise import LLM, SamplingParams
from spanwise.cache.specs import page_shape
from spanwise.core.readout import Draw
from spanwise.engine.engine import Engine
from spanwise.kernels import selection
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.formats.portable_blocks import PortableBlocksFormat
from spanwise.kernels.interface import ACTIVATIONS, AttentionSpec, PagedKV
from spanwise.kernels.triton import attention, checked, graphs, grouped, linear, rows, sampling, trials
from spanwise.kernels.triton.backend import TritonKernels
from spanwise.kernels.triton.reference import DeviceReference
from spanwise.lora.request import LoRARequest
from tests.kernels.test_formats import random_blocks
from tests.support import kernels as cases
from tests.support import stand_in
from tests.support.kernels import ORACLE, OnTensors, attend, lazy, quantised

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
ON_GPU, GPU = not INTERPRETED, stand_in.GPU
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL = {"skip_tokenizer_init": True, "num_gpu_blocks_override": 4, "max_model_len": 16}


@pytest.fixture(autouse=True)
def stood_in(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETED:  # which takes long over each program, even an idle one
        monkeypatch.setattr(attention, "PROGRAMS", 8)
    with stand_in.gpu(monkeypatch) if INTERPRETED else contextlib.nullcontext() as mode:
        yield mode


class FromHost(OnTensors):
    def __init__(self, allow_low_precision=False, invariant=True):
        super().__init__(TritonKernels(GPU, 1, allow_low_precision, invariant))


def floats(outputs, inputs, dtype=torch.float32):
    return lazy(*(torch.randn(outputs, inputs) / inputs**0.5).to(dtype).chunk(2))


def integers(outputs, inputs, bits, irregular=False):
    """Irregular ones have zeros, float32 scales, and inputs out of order with gaps between them."""
    groups = math.ceil(inputs / GROUP) + irregular
    values = torch.randint(2**bits, (outputs, groups, GROUP), dtype=torch.uint8)
    scales = torch.randn(outputs, groups) / 2**bits / inputs**0.5
    if not irregular:
        return quantised(values, scales.half(), None, None, inputs, bits)
    order = torch.randperm(groups * GROUP).int()
    zeros = torch.randint(2**bits, (outputs, groups)).half()
    return quantised(values, scales, zeros, order.masked_fill(order >= inputs, -1), inputs, bits)


def codes_of_floats(outputs, inputs, bits):
    """Any but NaN."""
    weights = integers(outputs, inputs, bits)
    weights.values[weights.values & 127 == 127] = 0
    return weights._replace(is_float=True)


def blocks(outputs, inputs, *names):
    """Cut from the middle of a block, as a rank's share may be."""
    parts = [random_blocks(name, outputs // 2, 256).columns(slice(40, 40 + inputs)) for name in names]
    return PortableBlocksFormat(parts).encode(parts, ORACLE.kernels)


FORMATS = {
    "float32": floats,
    "float16": lambda *shape: floats(*shape, torch.float16),
    "bfloat16": lambda *shape: floats(*shape, torch.bfloat16),
    "int8": lambda *shape: integers(*shape, 8),
    "int4": lambda *shape: integers(*shape, 4),
    "irregular int8": lambda *shape: integers(*shape, 8, True),
    "irregular int4": lambda *shape: integers(*shape, 4, True),
    "fp8": lambda *shape: codes_of_floats(*shape, 8),
    "Q4_K": lambda *shape: blocks(*shape, "Q4_K", "Q4_K"),
    "Q2_K with Q6_K": lambda *shape: blocks(*shape, "Q2_K", "Q6_K"),
    "mxfp4": lambda *shape: codes_of_floats(*shape, 4),
}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("gated", [False, True])
def test_linear_and_lookup(kind, gated):
    kernels, weights, bias = FromHost(), FORMATS[kind](90, 70), torch.randn(90)
    x, added, residual = torch.randn(19, 70), torch.randn(19, 90), torch.randn(19, 45 if gated else 90)
    ours, theirs = (each.pack(weights, bias, "silu", gated) for each in (kernels, ORACLE))
    expected = ORACLE.linear(x, theirs, residual, None, added)
    assert_close(kernels.linear(x, ours, residual, None, added), expected, **CLOSE)
    if not gated:
        assert torch.equal(kernels.lookup(ours, [89, 0, 33, 33]), ORACLE.lookup(theirs, [89, 0, 33, 33]))
    assert_close(OnTensors(DeviceReference(1, GPU)).linear(x, ours, residual, None, added), expected, **CLOSE)


@pytest.mark.parametrize(
    ("kind", "allow_low_precision"),
    [("bfloat16", True), ("float16", True), ("irregular int4", True), ("float32", False)],
)
def test_a_row_is_the_same_in_every_tile_and_with_split_sums(kind, allow_low_precision, monkeypatch):
    monkeypatch.setattr(linear, "MIN_SEGMENT", 128 if INTERPRETED else 512)
    size_k = 270 if INTERPRETED else 4096
    kernels, weights, bias = FromHost(allow_low_precision), FORMATS[kind](40, size_k), torch.randn(40)
    x, residual = torch.randn(131, size_k), torch.randn(131, 20)
    matrix = kernels.pack(weights, bias, "silu", True)
    assert linear._segment_size(matrix) < size_k
    whole = kernels.linear(x, matrix, residual)
    for count in (1, 17):
        assert torch.equal(kernels.linear(x[-count:], matrix, residual[-count:]), whole[-count:])

    dtype, dense = linear.operand_type(matrix, not allow_low_precision), ORACLE.pack(weights).floats(slice(None))
    rounded = ORACLE.pack(lazy(dense.to(dtype)), bias, "silu", True)
    assert_close(whole, ORACLE.linear(x.to(dtype).float(), rounded, residual), **CLOSE)


def test_matmuls_through_the_library(monkeypatch):
    weights, bias, x, calls = floats(40, 70, torch.bfloat16), torch.randn(40), torch.randn(20, 70), []
    matmul = linear._library_matmul
    monkeypatch.setattr(linear, "_library_matmul", lambda *operands: calls.append(1) or matmul(*operands))
    results = []
    for invariant in (True, False):
        kernels = FromHost(True, invariant)
        results.append(kernels.linear(x, kernels.pack(weights, bias, "gelu", True), x[:, :20]))
        assert len(calls) == (not invariant)
    assert_close(*results, **CLOSE)


def test_weights_keep_their_size():
    sizes = {kind: FromHost().pack(make(32, 128)).values.nbytes / 32 / 128 for kind, make in FORMATS.items()}
    assert [sizes[kind] for kind in ("float32", "bfloat16", "int8", "int4")] == [4, 2, 1, 0.5]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    weights, x = floats(1, 1), torch.cat([torch.linspace(-9, 9, 60), torch.tensor([-1e15, -90, 90, 1e15])])
    ours, theirs = (each.linear(x[:, None], each.pack(weights, None, activation)) for each in (FromHost(), ORACLE))
    assert_close(ours, theirs, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("split", [False, True])
def test_grouped_matmul_with_matrices_of_every_kind(split, monkeypatch):
    monkeypatch.setattr("spanwise.kernels.triton.grouped.SCANNED_AT_ONCE", 32)
    sources = [floats(40, 48), floats(40, 48), *(integers(40, 48, 4, True) for _ in range(2)), integers(40, 48, 8)]
    kernels, x, biases = FromHost(), torch.randn(70, 96 if split else 48), torch.randn(5, 40)
    choices = torch.stack([torch.randperm(6)[:2] - 1 for _ in x]).int()
    ours, theirs = (
        [each.pack(source, bias, "silu", True) for source, bias in zip(sources, biases, strict=True)]
        for each in (kernels, ORACLE)
    )
    whole = kernels.grouped_matmul(x, ours, choices, 20, split)
    assert_close(whole, ORACLE.grouped_matmul(x, theirs, choices, 20, split), **CLOSE)
    assert torch.equal(kernels.grouped_matmul(x[-3:], ours, choices[-3:], 20, split), whole[-3:])


def test_lora_slots():
    whole, last_two, first_slot = cases.check_lora_slots(FromHost(), 1e-4)
    assert torch.equal(last_two, whole[-2:])
    assert_close(first_slot, whole[:3], **CLOSE)


@pytest.mark.parametrize(("size", "has_bias"), [(2, False), (4, True)])
def test_causal_conv(size, has_bias):
    cases.check_causal_conv(FromHost(), size, has_bias)


def test_gated_delta_net():
    cases.check_gated_delta_net(FromHost(), 2, 4, 12, 20, 3)


def test_attention_with_sinks_a_bias_and_limits_on_both_sides():
    cases.check_attention_terms(FromHost(), 24, 1e-4, 30)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.int8, 0.05)], ids=str)
def test_attention_maps(dtype, tolerance):
    cases.check_attention_map(FromHost(), dtype, tolerance, 31)


@pytest.mark.parametrize(
    "check", ["elementwise", "scaled_routing_and_rotary_axes", "adjust_logits", "steer", "guide_logits"]
)
def test_elementwise_kernels_and_logit_edits(check):
    getattr(cases, f"check_{check}")(FromHost())


def test_new_weights_keep_their_place():
    cases.check_repack(FromHost(), torch.bfloat16)


@pytest.mark.parametrize("normalise", [False, True])
def test_route_and_combine(normalise):
    kernels, logits, x = FromHost(), (torch.randn(4, 6) * 2).round(), torch.randn(4, 30)
    logits[1, :4] = -math.inf
    choices, shares = kernels.route(logits, 3, normalise)
    assert_close((choices, shares), ORACLE.route(logits, 3, normalise))
    residual = x[:, :10] if normalise else None
    assert_close(kernels.moe_combine(x, shares, residual), ORACLE.moe_combine(x, shares, residual))
    assert kernels.route(torch.full((1, 6), math.nan), 3, normalise)[0].tolist() == [[0, 1, 2]]


def test_norms_added_rows_and_angles():
    kernels, x, weight = FromHost(), torch.randn(3, 77) * 30 + 9, torch.randn(77)
    for bias, residual in ((None, x), (torch.randn(77), None)):
        whole = kernels.norm(x, weight, bias, 1e-2, residual)
        assert_close(whole, ORACLE.norm(x, weight, bias, 1e-2, residual))
    assert torch.equal(kernels.norm(x[2:], weight, bias, 1e-2), whole[2:])
    indices = torch.tensor([2, 0, 0], dtype=torch.int32)
    assert torch.equal(kernels.add_rows(x, x, indices), ORACLE.add_rows(x, x, indices))
    turning = torch.tensor([0, 1, 77, 131071], dtype=torch.int32), torch.rand(40), 1.2
    assert_close(kernels.rotary_angles(*turning), ORACLE.rotary_angles(*turning))


@pytest.fixture
def short_segments(monkeypatch):
    """In the interpreter, so that a few rows go round the lanes. Gives a length that does."""
    if INTERPRETED:
        monkeypatch.setattr(attention, "SEGMENT", type(attention.SEGMENT)(32))
        monkeypatch.setattr(attention, "LANES", type(attention.LANES)(2))
        monkeypatch.setattr(attention, "MAX_SLOTS", 16)
        monkeypatch.setattr(attention, "MAX_SHORT_ROWS", 8)
        monkeypatch.setattr(attention, "PROGRAMS", 24)
    return attention.SEGMENT.value * attention.LANES.value + 19


@pytest.mark.parametrize(
    ("heads", "dtype", "rotary_dim", "normed", "is_long"),
    [
        (AttentionSpec(3, 1, 16, 0.25), torch.float32, 16, False, True),
        (AttentionSpec(2, 1, 24, 0.2, window=21, softcap=1.5), torch.float16, 8, True, True),
        (AttentionSpec(4, 2, 80, 0.1, window=3), torch.bfloat16, 80, False, False),
        (AttentionSpec(4, 1, 48, 0.2), torch.int8, 16, True, True),
        (AttentionSpec(17, 1, 6, 0.4), torch.float16, 0, True, False),
        (AttentionSpec(1, 1, 320, 0.06), torch.float32, 320, False, False),
        *[
            (AttentionSpec(4, 1, 128, 0.1), dtype, 128, False, True)
            for dtype in (torch.float16, torch.bfloat16) * ON_GPU
        ],
    ],
    ids=str,
)
def test_attention(short_segments, heads, dtype, rotary_dim, normed, is_long):
    length, kernels = short_segments if is_long else 8, FromHost(dtype != torch.float32)
    sequences = [
        torch.randn(count, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim) for count in (length, 3)
    ]
    at_once, rest = [[(0, 0, length), (1, 0, 3)]], (rotary_dim, torch.rand(2, heads.head_dim) + 0.5 if normed else None)
    whole = attend(kernels, heads, dtype, sequences, at_once, *rest)
    operands = torch.bfloat16 if dtype == torch.int8 else dtype  # what queries and weights are rounded to
    tolerance = max(2e-5, 2 * torch.finfo(operands).eps)
    assert_close(whole, attend(ORACLE, heads, dtype, sequences, at_once, *rest), atol=tolerance, rtol=tolerance)
    cuts = [0, length - 5, length - 1, length]
    chunked = [[(1, step, step + 1), (0, cuts[step], cuts[step + 1])] for step in range(3)]
    assert_close(attend(kernels, heads, dtype, sequences, chunked, *rest), whole, atol=0, rtol=0)


def test_attention_both_ways(monkeypatch):
    monkeypatch.setattr(attention, "PROGRAMS", 1)
    heads, sequences = AttentionSpec(2, 2, 9, 0.3), [torch.randn(count, 54) for count in (5, 1, 3)]
    arguments = heads, torch.float32, sequences, [[(0, 0, 5), (1, 0, 1), (2, 0, 3)]], 0, None, False
    assert_close(attend(FromHost(False), *arguments), attend(ORACLE, *arguments))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize("column", [17, 40], ids=["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(column, dtype):
    qkv = torch.randn(4, 48)
    qkv[2, column] = math.nan
    (mixed,) = attend(FromHost(True), AttentionSpec(1, 1, 16, 1), dtype, [qkv], [[(0, 0, 4)]])
    assert mixed.isnan().any(1).tolist() == [False, False, True, True]


def test_a_float16_cache_saturates():
    arguments = AttentionSpec(1, 1, 16, 1), torch.float16, [torch.full((2, 48), 1e6)], [[(0, 0, 2)]]
    assert attend(FromHost(True), *arguments)[0].unique().tolist() == [65504]


def test_sample(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_AT_ONCE", 256)
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 9, 1, 0), (1.5, 0, 0.6, 0), (1, 0, 1, 0.1), (2, 50, 0.8, 0.05)]
    draws = [Draw(*setting, uniform) for setting in settings for uniform in torch.rand(2).tolist()]
    draws += [Draw(1, 0, 1e-60, 0, 0.5), Draw(1, 0, 1, 0, 0), Draw(1, 2**53, 1, 0, 1 - 2**-53), Draw(1, 1, 1, 0, 0.9)]
    logits = torch.randn(len(draws), 500) * 3
    logits[:, ::7], logits[-1, [5, 300]] = -math.inf, 20  # a tie at the cutoff keeps both
    (tokens, left), (expected, expected_left) = FromHost().sampled(logits, draws), ORACLE.sampled(logits, draws)
    assert tokens == expected
    assert_close(left, expected_left)


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_sample_on_degenerate_rows(temperature):
    logits = torch.zeros(4, 21)
    logits[0], logits[1, 20], logits[2, [5, 9]], logits[3, 6] = -math.inf, math.nan, math.inf, torch.finfo().max
    assert FromHost().sample(logits, [Draw(temperature, 0, 0.9, 0, 1 - 2**-53)] * 4) == [-1, -1, 5, 6]


@pytest.mark.parametrize(("top", "normalise"), [(0, True), (5, False), (300, True)])
def test_score(top, normalise, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_AT_ONCE", 256)
    logits = (torch.randn(3, 300) * 30).round() / 8  # with ties
    logits[0, :2], logits[1, ::2], logits[2, 9] = torch.tensor([-0.0, 0.0]), -math.inf, math.inf
    ids = torch.randint(300, (3, 2))
    assert_close(FromHost().score(logits, ids, top, normalise), ORACLE.score(logits, ids, top, normalise))


def test_padding_rows_write_nothing_and_change_nothing(stood_in):
    on, spec, padding = FromHost(True), AttentionSpec(2, 1, 16, 0.25), {"positions": -1, "lens": 0, "offsets": -1}
    columns = dict(zip(padding, np.array([[0, 1, 2], [1, 2, 3], [0] * 3], np.int32), strict=True))
    batch = on.kernels.batch(on.buffer(torch.randn(3, 64)), columns, np.ones(1, np.int32))
    eager, replayed = (on.buffer(torch.ones(3, *page_shape(1, 16))) for _ in range(2))

    def forward(batch, pages=replayed):
        operands = batch.embeddings, None, spec, PagedKV(pages, *batch.columns.values(), batch.page_table)
        on.kernels.write_kv(*operands)
        return [on.kernels.attend(*operands)]

    capture = stand_in.Recapture(stood_in) if INTERPRETED else graphs.CudaCapture(GPU)
    (padded,), (plain,) = graphs.Graphs(forward, 64, padding, 8, GPU, capture)(batch), forward(batch, eager)
    assert torch.equal(on.tensor(padded), on.tensor(plain))
    assert torch.equal(on.tensor(replayed), on.tensor(eager))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random Llama in bfloat16, with an adapter in a subfolder."""
    folder, random = tmp_path_factory.mktemp("model"), torch.Generator().manual_seed(0)
    config = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [f"self_attn.{letter}_proj" for letter in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    shapes = {f"model.layers.0.{name}": (32, 32) for name in matrices} | {"model.norm": (32,), "lm_head": (50, 32)}
    shapes |= {f"model.layers.0.{name}_layernorm": (32,) for name in ("input", "post_attention")}

    def save(path, shapes):
        values = {name: torch.randn(shape, generator=random) / 5 + (len(shape) == 1) for name, shape in shapes.items()}
        save_file({f"{name}.weight": value.bfloat16() for name, value in values.items()}, path)

    save(folder / "model.safetensors", shapes | {"model.embed_tokens": (50, 32)})
    (folder / "lora").mkdir()
    (folder / "lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    target = "base_model.model.model.layers.0.mlp.up_proj"
    save(folder / "lora/adapter_model.safetensors", {f"{target}.lora_A": (4, 32), f"{target}.lora_B": (32, 4)})
    return folder


@pytest.fixture
def capture(stood_in, monkeypatch):
    """Lets an engine take the stand-in for a GPU, and gives what stands in for its graphs."""
    if not INTERPRETED:
        return None
    recapture = stand_in.Recapture(stood_in)
    monkeypatch.setattr(graphs, "CudaCapture", lambda device: recapture)
    monkeypatch.setattr(selection, "_is_interpreted", lambda: False)
    monkeypatch.setattr(attention, "PROGRAMS", 1)
    monkeypatch.setattr(checked, "CheckedKernels", TritonKernels)  # its trials would take minutes here
    return recapture


def generate(model, prompts, adapters, **options):
    """Each request's tokens, and the scores of its prompt and of its tokens."""
    params = SamplingParams(seed=1, max_tokens=2, logprobs=0, prompt_logprobs=0)
    with LLM(model, **SMALL | options) as llm:
        results = llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], params, lora_request=adapters, use_tqdm=False
        )
    entries = [[*result.prompt_logprobs[1:], *result.outputs[0].logprobs] for result in results]
    scores = [[score.logprob for entry in own for score in entry.values()] for own in entries]
    return [result.outputs[0].token_ids for result in results], scores


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"dtype": "float32"}, 1e-4), ({"quantization": "int4"}, 0.05)], ids=["exact", "int4"]
)
def test_a_model_with_an_adapter_on_the_gpu_with_and_without_graphs(model, options, tolerance, capture, monkeypatch):
    prompts, adapters = [[5, 6, 7], [5, 6]], [LoRARequest("tuned", 1, str(model / "lora")), None]
    with monkeypatch.context() as patch:
        patch.setenv("SPANWISE_KERNELS", "portable")
        expected = generate(model, prompts, adapters, **options)
    assert abs(expected[1][0][0] - expected[1][1][0]) > 2 * tolerance  # the adapter shows
    tokens, scores = generate(model, prompts, adapters, device="cuda", **options)
    assert tokens == expected[0]
    assert_close(scores, expected[1], atol=tolerance, rtol=0)
    alone = generate(model, prompts[1:], None, device="cuda", enforce_eager=True, max_num_batched_tokens=1, **options)
    assert alone == (tokens[1:], scores[1:])
    assert not INTERPRETED or (capture.captures, capture.replays) == (2, 2)


@pytest.mark.skipif(ON_GPU, reason="only the stand-in counts")
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 5, "top_p": 0.8, "repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {3: 1}}]
)
def test_a_decode_step_waits_once_and_its_uploads_do_not_follow_its_penalties(model, capture, stood_in, options):
    counts, run_step = [], Engine.step

    def step(engine):
        before = np.array([stood_in.uploads, stood_in.reads])
        outputs = run_step(engine)
        counts.append(([stood_in.uploads, stood_in.reads] - before).tolist())
        return outputs

    with LLM(model, device="cuda", **SMALL) as llm:
        llm._engine.step = lambda: step(llm._engine)
        llm.generate([[5, 6, 7], [8]], SamplingParams(max_tokens=3, ignore_eos=True, **options), use_tqdm=False)
    assert counts[-1] == [3, 1]  # the graph's inputs and then, while it runs, the states' slots and the draws


@pytest.fixture
def checking(monkeypatch, tmp_path):
    """Makes kernels that have remembered no verdict. In the interpreter their trials are short."""
    monkeypatch.setattr(checked, "_versions", lambda device: (str(tmp_path),))
    if INTERPRETED:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(trials, "BATCHES", (8, 1))
        monkeypatch.setattr(attention, "PROGRAMS", 1)
    return lambda: OnTensors(checked.CheckedKernels(GPU, 1, allow_low_precision=False))


def test_every_kernel_passes_its_check(checking, caplog):
    on, logits = checking(), torch.randn(2, 70)
    for check in ("elementwise", "scaled_routing_and_rotary_axes", "adjust_logits", "steer", "guide_logits"):
        getattr(cases, f"check_{check}")(on)
    on.grouped_matmul(logits, [matrix := on.pack(integers(8, 70, 4))], torch.zeros(2, dtype=torch.int32), 8)
    on.norm(on.moe_combine(on.linear(on.lookup(matrix, [1]), matrix), logits[:1, :2]), logits[0, :4], None, 1e-5)
    on.sample(logits, [Draw(0, 0, 1, 0, 0)] * 2), on.score(logits, torch.zeros(2, 1).long(), 1, True)
    spec, kv = (
        AttentionSpec(1, 1, 16, 1),
        PagedKV(on.buffer(torch.zeros(1, 1, 2, 256)), *on.columns([0], [1], [0], [0])),
    )
    for kernel, *length in (["write_kv"], ["attend"], ["attention_map", 1]):
        getattr(on, kernel)(logits[:1, :48], None, spec, kv, *length)
    cases.check_causal_conv(on, 3, True)
    cases.check_gated_delta_net(on, 1, 1, 4, 4, 2)
    assert set(on.kernels._verdicts.values()) == {checked.RIGHT}
    assert {key[0] for key in on.kernels._verdicts} == {name for name in vars(trials.Trials) if name[0] != "_"}
    assert not caplog.text


@pytest.mark.parametrize(
    ("spoil", "said", "is_replaced"),
    [
        (lambda out: out.mul_(1.001), "The norm kernel fails its check", True),
        (lambda out: out.mul_(1 + (len(out) == 1) / 1000), "The norm kernel fails its check", True),
        (lambda out: out.mul_(1 + (len(out) == 1) * 1e-6), "its last bits depend on the batch", False),
    ],
    ids=["wrong", "wrong in one tile", "varies"],
)
def test_a_faulty_kernel_is_named_replaced_and_remembered(checking, monkeypatch, caplog, spoil, said, is_replaced):
    x, weight, norm, calls = torch.randn(1, 40), torch.randn(40), rows.norm, []
    monkeypatch.setattr(rows, "norm", lambda *operands: calls.append(1) or spoil(norm(*operands)))
    for _ in range(2):
        caplog.clear(), calls.clear()
        assert_close(checking().norm(x, weight, None, 0.1), ORACLE.norm(x, weight, None, 0.1), atol=1e-5, rtol=1e-5)
        assert said in caplog.text
    assert len(calls) == (not is_replaced)  # with no second trial


def test_a_kernel_that_cannot_be_built_is_replaced_and_tried_again_at_the_next_start(checking, monkeypatch, caplog):
    def fail(*operands):
        raise RuntimeError("Failed to find C compiler")

    x, weight = torch.randn(1, 40), torch.randn(40)
    with monkeypatch.context() as patch:
        patch.setattr(rows, "norm", fail)
        assert_close(checking().norm(x, weight, None, 0.1), ORACLE.norm(x, weight, None, 0.1), atol=1e-5, rtol=1e-5)
    assert "find C compiler" in caplog.text
    (on := checking()).norm(x, weight, None, 0.1)
    assert [*on.kernels._verdicts.values()] == [checked.RIGHT]


def test_rounding_passes_the_check_though_a_row_has_one_output():
    x, weight = torch.randn(300, 768), torch.randn(768, 1)
    assert checked._is_close(x.bfloat16().float() @ weight, x @ weight, trials.ROUNDED)
    assert not checked._is_close(x[:, 16:] @ weight[16:], x @ weight, trials.ROUNDED)


def test_the_check_of_many_experts_reaches_the_tile_for_prefill(monkeypatch):
    tiles, on = set(), FromHost()
    monkeypatch.setattr(grouped, "launch", lambda *operands, ROWS=None, **settings: tiles.add(ROWS))
    x, choices = on.buffer(torch.randn(1, 64)), on.buffer(torch.zeros(1, 4, dtype=torch.int32))
    trial = trials.Trials(DeviceReference(1, GPU)).grouped_matmul(x, [on.pack(floats(16, 64))] * 128, choices, 16)
    for count in trial.batches:
        trial.run(on.kernels, count)
    assert tiles == {None, linear.SMALL.rows, linear.MEDIUM.rows}


def test_a_graph_takes_embeddings_as_they_were_edited(capture):
    kernels = FromHost().kernels
    rows = kernels.lookup(kernels.pack(floats(8, 32)), [1, 2])
    kernels.put_rows(rows, [1], kernels.upload(np.ones((1, 32), np.float32)))  # as an adapter's trained tokens do
    replay = kernels.compile(lambda batch: [Buffer(batch.embeddings.array * 2)], 32, {"positions": 0}, 2)
    (found,) = replay(kernels.batch(rows, {"positions": np.arange(2, dtype=np.int32)}, np.zeros(1, np.int32)))
    assert found.array[1].tolist() == [2] * 32


def test_a_model_runs_on_the_reference_where_attention_is_wrong(model, checking, monkeypatch, caplog):
    expected, attend = generate(model, [[5, 6, 7]], None, dtype="float32", device="cpu"), attention.attend
    monkeypatch.setattr(selection, "_is_interpreted", lambda: False)
    monkeypatch.setattr(graphs, "CudaCapture", lambda device: None)
    monkeypatch.setattr(attention, "attend", lambda *operands: attend(*operands).flip(1))
    assert_close(generate(model, [[5, 6, 7]], None, dtype="float32", device="cuda"), expected, **CLOSE)
    assert "The attend kernel fails its check" in caplog.text


def assert_states_agree(folder, tolerance, **options):
    """Of two prompts, which leave their graph some padding."""

    def states(device):
        with LLM(folder, device=device, **SMALL | options) as llm:
            results = llm.encode([[5, 6, 7], [8, 9]], pooling_task="token_embed", use_tqdm=False)
        return [result.outputs.data for result in results]

    assert_close(states("cuda"), states("cpu"), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["MixtralForCausalLM"], "num_local_experts": 3, "num_experts_per_tok": 2},
        {"architectures": ["Gemma3ForCausalLM"], "head_dim": 16, "sliding_window": 2},
        {"architectures": ["BertModel"]},
        {"architectures": ["Lfm2ForCausalLM"], "full_attn_idxs": [1], "num_hidden_layers": 2, "block_multiple_of": 8},
    ],
    ids=["experts", "windows", "encoder", "recurrent"],
)
def test_other_families_fit_in_a_graph(tmp_path, capture, config):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"num_key_value_heads": 1} | config))
    assert_states_agree(tmp_path, 1e-5, load_format="dummy", dtype="float32", num_gpu_blocks_override=8)
    assert not INTERPRETED or capture.replays == 1


def test_the_fallback_passes_its_trial_though_matmuls_round(tmp_path, capture):
    import transformers

    config = transformers.Olmo2Config(**SIZES, initializer_range=0.3, eos_token_id=2)
    transformers.Olmo2ForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    assert_states_agree(tmp_path, 0.02)


@pytest.mark.skipif(not INTERPRETED, reason="only the stand-in counts copies")
def test_a_step_makes_one_copy_to_the_host(model, stood_in, capture, monkeypatch):
    monkeypatch.setattr("spanwise.runner.runner.LOGITS_BYTES", 1)
    plain = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    edited = SamplingParams(max_tokens=2, ignore_eos=True, top_k=5, repetition_penalty=1.2, logit_bias={3: 1})
    with LLM(model, device="cuda", **SMALL) as llm:
        before = stood_in.reads
        llm.generate([[5], [6]], [plain, edited], use_tqdm=False)
    assert (capture.replays, stood_in.reads - before) == (2, 2)


@pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
def test_the_interpreter_runs_a_model_on_cpu_tensors(model, monkeypatch):
    monkeypatch.undo()
    expected = generate(model, [[5, 6]], None, dtype="float32")
    monkeypatch.setenv("SPANWISE_KERNELS", "triton")
    kernels = selection.select_kernels(True)
    assert (kernels.name, kernels.on_gpu) == ("triton", False)
    assert_close(generate(model, [[5, 6]], None, dtype="float32"), expected, **CLOSE)
