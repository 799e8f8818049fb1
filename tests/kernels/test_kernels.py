"""Every native kernel set against the portable one, and against itself under other batches and threads."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from spanwise.cache.specs import page_shape
from spanwise.core.readout import Draw
from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.cpu.library import runnable_libraries
from spanwise.kernels.dtypes import BFLOAT16, FLOAT16
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.interface import ACTIVATIONS, AttentionSpec, PagedKV
from tests.support import kernels as cases
from tests.support.kernels import ORACLE, OnTensors, attend, every_set, lazy, quantised

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("in_features", "width"), [(64, 32), (37, 45), (1, 1)])
def test_linear(kernels, dtype, gated, in_features, width):
    parts = lazy(*torch.randn(2, width, in_features).to(dtype))
    bias, x = torch.randn(2 * width), torch.randn(29, in_features)
    residual = torch.randn(29, width if gated else 2 * width)
    matrix = kernels.pack(parts, bias, "silu", gated)
    whole = kernels.linear(x, matrix, residual)
    assert_close(whole, ORACLE.linear(x, ORACLE.pack(parts, bias, "silu", gated), residual), atol=1e-4, rtol=1e-4)
    for rows in range(1, 14):
        kernels.kernels.threads = 1 + rows % 3
        assert torch.equal(kernels.linear(x[-rows:], matrix, residual[-rows:]), whole[-rows:])


def test_linear_over_several_row_blocks(kernels):
    parts, x = lazy(torch.randn(20, 2100).bfloat16()), torch.randn(130, 2100)
    assert_close(kernels.linear(x, kernels.pack(parts)), ORACLE.linear(x, ORACLE.pack(parts)), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(kernels, activation):
    parts, x = lazy(torch.ones(1, 1)), torch.cat([torch.linspace(-9, 9, 301), torch.tensor([-1e15, -90, 90, 1e15])])
    ours, theirs = (each.linear(x[:, None], each.pack(parts, None, activation)) for each in (kernels, ORACLE))
    assert_close(ours, theirs, atol=1e-6, rtol=1e-6)


@every_set
def test_only_the_bfloat16_dot_product_rounds_activations_and_for_every_row_count(kernels):
    library = kernels.kernels._library
    kernels = OnTensors(CpuKernels(library, threads=2, allow_low_precision=True))
    parts, x = lazy(torch.randn(70, 50).bfloat16()), torch.randn(27, 50)
    matrix = kernels.pack(parts)
    whole = kernels.linear(x, matrix)
    seen = x.bfloat16().float() if library.name in ("avx512_amx", "avx512_bf16") else x
    assert_close(whole, ORACLE.linear(seen, ORACLE.pack(parts)), atol=1e-4, rtol=1e-4)
    for rows in (1, 5, 7):
        assert torch.equal(kernels.linear(x[:rows], matrix), whole[:rows])


@pytest.mark.parametrize("kernels", ["avx512_amx", "avx512_bf16"], indirect=True)
@pytest.mark.parametrize("spread", [0, 9], ids=["12 bits", "16 bits"])
def test_a_bfloat16_matmul_gives_a_row_one_result_at_any_height_and_team_size(kernels, spread):
    kernels.kernels._allow_low_precision = True
    parts = lazy((torch.randn(250, 300) * 2 ** (spread * torch.randn(250, 300)).clamp(max=0)).bfloat16())
    bias, x, residual = torch.randn(250), torch.randn(210, 300), torch.randn(210, 250)
    whole = kernels.linear(x, matrix := kernels.pack(parts, bias), residual)
    assert (matrix.bytes < 250 * 300 * 2) == (not spread)
    assert_close(whole, ORACLE.linear(x.bfloat16().float(), ORACLE.pack(parts, bias), residual), atol=1e-3, rtol=1e-4)
    for rows, kernels.kernels.threads in itertools.product((1, 16, 17, 32, 33, 100), (1, 9)):
        assert torch.equal(kernels.linear(x[-rows:], matrix, residual[-rows:]), whole[-rows:])


@pytest.mark.parametrize("kernels", ["avx512_bf16", "avx512"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_preferring_bfloat16_rounds_weights_only_where_an_instruction_gains_by_it(kernels, dtype):
    own, table = (
        OnTensors(CpuKernels(kernels.kernels._library, 2, True, prefer_bfloat16=True)),
        torch.randn(40, 50).to(dtype),
    )
    table[3, 4], table[3, 5] = math.nan, math.inf
    expected = table.bfloat16() if own.kernels.name == "avx512_bf16" else table
    assert_close(own.lookup(own.pack(lazy(table)), list(range(40))), expected.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_packed_weights_keep_their_precision_and_values(kernels, dtype):
    table, ids = torch.randn(128, 64).to(dtype), [127, 0, 33, 33]  # a shape that needs no padding
    matrix = kernels.pack(lazy(table))
    assert matrix.bytes < table.nbytes if dtype == torch.bfloat16 else matrix.bytes == table.nbytes
    assert torch.equal(kernels.lookup(matrix, ids), table[ids].float())
    assert torch.equal(kernels.lookup(kernels.pack(lazy(table[:, :21])), ids), table[ids, :21].float())


@pytest.mark.parametrize("width", [3, 64, 77])
def test_norms_and_added_rows(kernels, width):
    x, weight = torch.randn(5, width) * 30, torch.randn(width)
    for bias in (None, torch.randn(width)):
        assert_close(kernels.norm(x + 9, weight, bias, 1e-2), ORACLE.norm(x + 9, weight, bias, 1e-2))
    assert_close(kernels.norm(x, weight, None, 1e-2, x), ORACLE.norm(x, weight, None, 1e-2, x))
    indices = torch.tensor([4, 0, 0, 2, 1], dtype=torch.int32)
    assert torch.equal(kernels.add_rows(x, x, indices), ORACLE.add_rows(x, x, indices))


def random_integers(bits, outputs, inputs, general):
    """If `general`: with zeros, float32 scales, and the inputs shuffled among padding."""
    count = -(-inputs // GROUP) + general
    values, scales = (
        torch.randint(2**bits, (outputs, count, GROUP), dtype=torch.uint8),
        torch.randn(outputs, count) / 2**bits,
    )
    values[0], values[-1] = 0, 2**bits - 1
    if not general:
        return quantised(values, scales.half(), None, None, inputs, bits)
    order = torch.randperm(count * GROUP).int()
    return quantised(
        values, scales, torch.randint(2**bits, scales.shape).half(), order.where(order < inputs, -1), inputs, bits
    )


def in_bytes(x, weights):
    """What is left of inputs once each block of them is rounded."""
    order = torch.arange(weights.values[0].size) if weights.order is None else torch.from_numpy(weights.order).long()
    present = (order >= 0) & (order < x.shape[1])
    placed = (x[:, order.where(present, 0)] * present).unflatten(1, (-1, GROUP))
    scales = placed.abs().amax(2, keepdim=True).clamp(min=1e-20) / 127
    return x.index_copy(1, order[present], ((placed / scales).round() * scales).flatten(1)[:, present])


@every_set
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("allow_low_precision", [True, False])
@pytest.mark.parametrize("general", [False, True])
def test_integer_weights(kernels, bits, allow_low_precision, general):
    weights, bias, x = random_integers(bits, 70, 75, general), torch.randn(70), torch.randn(19, 75)
    x[0], x[1], x[2] = 3, -3, 0  # the largest sums, and none
    kernels.kernels._allow_low_precision, matrix = allow_low_precision, kernels.pack(weights, bias, "silu", general)
    whole, oracle = kernels.linear(x, matrix), ORACLE.pack(weights, bias, "silu", general)
    assert_close(whole, ORACLE.linear(in_bytes(x, weights) if allow_low_precision else x, oracle), atol=2e-4, rtol=1e-4)
    for rows in range(1, 10):
        kernels.kernels.threads = 1 + rows % 3
        assert torch.equal(kernels.linear(x[-rows:], matrix), whole[-rows:])
    assert torch.equal(kernels.lookup(kernels.pack(weights), [69, 0, 17]), ORACLE.lookup(oracle, [69, 0, 17]))
    x[3, 5], x[4, 70] = math.nan, math.inf
    assert kernels.linear(x, matrix).isfinite().any(1).tolist() == [row not in (3, 4) for row in range(19)]


@pytest.mark.parametrize("gated", [False, True])
def test_linear_adds_before_its_activation(kernels, gated):
    parts, x, added = lazy(*torch.randn(2, 21, 9)), torch.randn(8, 9), torch.randn(8, 42)
    results = [own.linear(x, own.pack(parts, None, "gelu", gated), added=added) for own in (kernels, ORACLE)]
    assert_close(*results)


@pytest.mark.parametrize("normalise", [False, True])
def test_routed_matmuls(kernels, normalise):
    logits, x, residual = torch.randn(17, 5).round(), torch.randn(17, 20), torch.randn(17, 20)  # with ties
    ups, downs = [lazy(*torch.randn(2, 11, 20)) for _ in range(5)], [lazy(torch.randn(20, 11)) for _ in range(5)]

    def mixed(own, rows=slice(None)):
        choices, shares = own.route(logits[rows], 3, normalise)
        inner = own.grouped_matmul(x[rows], [own.pack(up, None, "silu", True) for up in ups], choices, 11)
        return own.moe_combine(
            own.grouped_matmul(inner, list(map(own.pack, downs)), choices, 20, split=True), shares, residual[rows]
        )

    assert_close(mixed(kernels), mixed(ORACLE), atol=1e-4, rtol=1e-4)
    assert torch.equal(mixed(kernels, slice(3, 4)), mixed(kernels)[3:4])


@every_set
@pytest.mark.parametrize("threads", [2, 7])
def test_experts_of_mixed_formats_are_cut_among_threads_with_no_change(kernels, threads):
    """Each row must equal a plain matmul's. The last expert is never chosen, and the first by every row."""
    kernels.kernels._allow_low_precision, (gate, up) = True, torch.randn(2, 200, 96)
    experts = [
        lazy(gate.bfloat16(), up.bfloat16()),
        lazy(gate, up.half()),
        random_integers(4, 400, 96, False),
        lazy(up, up),
    ]
    matrices, x = [kernels.pack(own, None, "silu", True) for own in experts], torch.randn(70, 96)
    choices = torch.tensor([[0, 2] if row % 9 else [1, 0] for row in range(70)], dtype=torch.int32)
    kernels.kernels.threads = 1
    expected = torch.stack([kernels.linear(x, matrix) for matrix in matrices], 1)[torch.arange(70)[:, None], choices]
    kernels.kernels.threads = threads
    for rows in (1, 70):
        assert torch.equal(kernels.grouped_matmul(x[:rows], matrices, choices[:rows], 200), expected[:rows].flatten(1))


@pytest.mark.native
def test_a_team_is_sized_to_its_work_and_experts_share_one_barrier():
    library, counts = next(iter(runnable_libraries().values())), []
    on = OnTensors(CpuKernels(library, threads=64, allow_low_precision=True))
    experts = [on.pack(lazy(torch.randn(576, 576).bfloat16())) for _ in range(16)]
    on.kernels._run = lambda program: counts.append(library.count_tasks(program, 64))
    x = torch.randn(900, 576)
    on.norm(x[:2], x[0], None, 1e-5), on.norm(x, x[0], None, 1e-5), on.linear(x[:1], experts[0])
    on.grouped_matmul(x[:1], experts, torch.arange(8, dtype=torch.int32)[None], 576)
    assert [own.barriers for own in counts] == [0, 1, 1, 1]
    assert [own.shares for own in counts[1::2]] == [64, 64]
    assert 18 <= counts[2].shares < 64


@pytest.mark.parametrize("allow_low_precision", [False, True])
def test_lora_slots(kernels, allow_low_precision):
    kernels = OnTensors(CpuKernels(kernels.kernels._library, threads=2, allow_low_precision=allow_low_precision))
    whole, last_two, first_slot = cases.check_lora_slots(kernels, 0.03 if allow_low_precision else 1e-4)
    assert torch.equal(last_two, whole[-2:])
    assert torch.equal(first_slot, whole[:3])


@pytest.mark.parametrize(("size", "has_bias"), [(2, False), (3, True), (7, False)])
def test_causal_conv(kernels, size, has_bias):
    for own in (kernels, ORACLE):
        cases.check_causal_conv(own, size, has_bias)


@pytest.mark.parametrize("sizes", [(2, 4, 16, 16, 4), (3, 3, 21, 37, 2), (1, 3, 128, 128, 4)])
def test_gated_delta_net(kernels, sizes):
    cases.check_gated_delta_net(kernels, *sizes)


@pytest.mark.parametrize(("dim", "length"), [(24, 300), (512, 40)])
def test_attention_with_sinks_a_bias_and_limits_on_both_sides(kernels, dim, length):
    cases.check_attention_terms(kernels, dim, 1e-4, length)


@pytest.mark.parametrize(
    "check", [cases.check_elementwise, cases.check_scaled_routing_and_rotary_axes, cases.check_adjust_logits]
)
def test_elementwise_kernels_and_logit_edits(kernels, check):
    check(kernels)
    check(ORACLE)


@pytest.mark.parametrize("check", [cases.check_steer, cases.check_guide_logits, cases.check_convert])
def test_steering_guidance_and_conversion(kernels, check):
    check(kernels)
    check(ORACLE)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.int8, 0.03)])
def test_attention_map(kernels, dtype, tolerance):
    for own in (kernels, ORACLE):
        cases.check_attention_map(own, dtype, tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_new_values_are_packed_in_place(kernels, dtype):
    cases.check_repack(kernels, dtype)


def test_a_call_with_an_unknown_field_or_the_wrong_type_is_refused(kernels):
    with pytest.raises(KeyError, match="weights"):
        kernels.kernels.call("Norm", rows=1, weights=np.ones(1, np.float32))
    with pytest.raises(TypeError, match="float64"):
        kernels.kernels.call("Norm", rows=1, weight=np.ones(1))


def test_rotary_angles(kernels):
    positions, frequencies = torch.tensor([0, 1, 77, 131071], dtype=torch.int32), torch.rand(9)
    assert_close(kernels.rotary_angles(positions, frequencies, 1.2), ORACLE.rotary_angles(positions, frequencies, 1.2))


@pytest.mark.parametrize(
    ("heads", "dtype", "length"),
    [
        (AttentionSpec(3, 1, 16, 0.25), torch.float32, 530),
        (AttentionSpec(4, 2, 64, 0.125), torch.float16, 270),
        (AttentionSpec(2, 2, 80, 0.1), torch.bfloat16, 60),
        (AttentionSpec(5, 1, 112, 0.1), torch.float32, 60),
        (AttentionSpec(2, 1, 6, 0.4), torch.float16, 60),
        (AttentionSpec(2, 1, 16, 0.25, window=8), torch.float32, 530),
        (AttentionSpec(2, 1, 20, 1, window=270, softcap=2), torch.float32, 560),
        (AttentionSpec(1, 1, 256, 0.06), torch.float32, 60),
    ],
    ids=str,
)
def test_attention(kernels, heads, dtype, length):
    sequences = [
        torch.randn(count, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim) for count in (length, 19)
    ]
    at_once = [[(0, 0, length), (1, 0, 19)]]
    rest = (heads.head_dim // 2, torch.randn(2, heads.head_dim)) if heads.softcap else (heads.head_dim,)
    whole = attend(kernels, heads, dtype, sequences, at_once, *rest)
    # The two may round a key to neighbouring 16-bit values.
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    assert_close(whole, attend(ORACLE, heads, dtype, sequences, at_once, *rest), atol=tolerance, rtol=tolerance)

    kernels.kernels.threads = 3
    cuts = [0, 1, 2, 17, length - 20, length - 2, length - 1, length]
    chunked = [[(1, step, step + 1), (0, cuts[step], cuts[step + 1])] for step in range(7)] + [[(1, 7, 19)]]
    assert_close(attend(kernels, heads, dtype, sequences, chunked, *rest), whole, atol=0, rtol=0)


@pytest.mark.parametrize("kernels", ["avx512_amx", "avx512_bf16"], indirect=True)
@pytest.mark.parametrize(
    "heads",
    [
        AttentionSpec(3, 1, 64, 0.125),
        AttentionSpec(2, 2, 21, 0.2, window=40, softcap=5),
        AttentionSpec(7, 1, 160, 0.08),
    ],
    ids=str,
)
def test_attention_by_the_bfloat16_dot_product(kernels, heads):
    rounding = OnTensors(CpuKernels(kernels.kernels._library, threads=2, allow_low_precision=True))
    assert rounding.attention_dtype(FLOAT16, ["float16"]) == FLOAT16
    assert rounding.attention_dtype(FLOAT16, ["float16", "bfloat16"]) == BFLOAT16

    sequences = [torch.randn(275, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)]
    whole, widened = (
        attend(own, heads, torch.bfloat16, sequences, [[(0, 0, 275)]], 20)[0] for own in (rounding, kernels)
    )
    assert 0 < (whole - widened).abs().max() < 2 * torch.finfo(torch.bfloat16).eps
    chunked = [[(0, start, stop)] for start, stop in itertools.pairwise([0, 1, 2, 3, 17, 256, 257, 274, 275])]
    assert torch.equal(attend(rounding, heads, torch.bfloat16, sequences, chunked, 20)[0], whole)


@every_set
@pytest.mark.parametrize("allow_low_precision", [False, True])
@pytest.mark.parametrize(
    "heads", [AttentionSpec(3, 1, 64, 0.125), AttentionSpec(2, 2, 42, 0.2, window=40, softcap=5)], ids=str
)
def test_attention_over_an_int8_cache(kernels, heads, allow_low_precision):
    kernels.kernels._allow_low_precision = allow_low_precision
    qkv = torch.randn(275, heads.num_heads + 2 * heads.num_kv_heads, heads.head_dim)
    qkv[:, : heads.num_heads, 30] = 0
    qkv[:, heads.num_heads, 30] = 20  # an outlier of the keys, as real models have
    qkv[5] = 0
    arguments = [qkv.flatten(1)], [[(0, 0, 275)]], 20
    whole, same_bytes = (attend(own, heads, torch.int8, *arguments)[0] for own in (kernels, ORACLE))
    exact = attend(ORACLE, heads, torch.float32, *arguments)[0]
    assert (whole - same_bytes).norm() < exact.norm() * (0.012 if allow_low_precision else 0.001)
    assert 0.003 < (whole - exact).norm() / exact.norm() < 0.025

    kernels.kernels.threads = 3
    chunked = [[(0, start, stop)] for start, stop in itertools.pairwise([0, 1, 2, 3, 17, 256, 257, 274, 275])]
    assert torch.equal(attend(kernels, heads, torch.int8, arguments[0], chunked, 20)[0], whole)


@pytest.mark.parametrize("kernels", ["avx512_amx", "avx512_bf16", "avx2"], indirect=True)
@pytest.mark.parametrize("threads", [1, 3])
def test_sequences_that_share_pages_attend_as_they_do_alone(kernels, threads):
    """Prefixes end inside and between segments, and so do the runs that follow them."""
    kernels.kernels._allow_low_precision, kernels.kernels.threads, spec = True, threads, AttentionSpec(5, 1, 16, 0.25)
    runs = [
        (32, 512, 3),
        (32, 530, 1),
        (16, 256, 1),
        (31, 505, 20),
        (32, 760, 40),
        (15, 300, 1),
        (32, 512, 1),
        (16, 255, 2),
    ]
    cache = kernels.strided(torch.randn(300, *page_shape(1, 16)).bfloat16())
    tables = [[*range(shared), *torch.randint(32, 300, (50 - shared,)).tolist()] for shared, _, _ in runs]
    qkv = [torch.randn(length, 7 * 16) for _, _, length in runs]

    def step(*chosen):
        rows = [(at, at + 1, 50 * own) for own in chosen for at in range(runs[own][1], sum(runs[own][1:]))]
        kv = PagedKV(cache, *kernels.columns(*zip(*rows, strict=True), list(itertools.chain(*tables))))
        return kernels.attend(torch.cat([qkv[own] for own in chosen]), None, spec, kv)

    for chosen in (range(8), (0, 1, 6, 2), (7, 6, 5, 4, 3, 2, 1, 0)):
        assert torch.equal(step(*chosen), torch.cat([step(own) for own in chosen]))


def test_attention_both_ways_with_no_rotation(kernels):
    sequences, steps = [torch.randn(length, 54) for length in (300, 1, 20)], [[(0, 0, 300), (1, 0, 1), (2, 0, 20)]]
    arguments = AttentionSpec(2, 2, 9, 0.3), torch.float32, sequences, steps
    assert_close(attend(kernels, *arguments, causal=False), attend(ORACLE, *arguments, causal=False))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8], ids=str)
@pytest.mark.parametrize("column", [17, 40], ids=["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(kernels, dtype, column):
    qkv = torch.randn(9, 48)
    qkv[7, column] = math.nan
    for own in (kernels, ORACLE):
        (mixed,) = attend(own, AttentionSpec(1, 1, 16, 1), dtype, [qkv], [[(0, 0, 9)]])
        assert mixed.isnan().any(1).tolist() == [False] * 7 + [True] * 2


def test_a_float16_cache_saturates(kernels):
    (mixed,) = attend(kernels, AttentionSpec(1, 1, 16, 1), torch.float16, [torch.full((2, 48), 1e6)], [[(0, 0, 2)]])
    assert mixed.unique().tolist() == [65504]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 9, 1, 0), (1.5, 0, 0.6, 0), (1, 0, 1, 0.1), (2, 50, 0.8, 0.05), (1, 0, 1e-9, 0)],
)
def test_sample(kernels, temperature, top_k, top_p, min_p):
    logits = torch.randn(24, 1003) * 3
    logits[:, ::7] = -math.inf
    draws = [Draw(temperature, top_k, top_p, min_p, uniform) for uniform in [0.0, *torch.rand(23).tolist()]]
    (tokens, left), (expected, expected_left) = kernels.sampled(logits, draws), ORACLE.sampled(logits, draws)
    assert tokens == expected
    assert_close(left, expected_left)


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_sample_on_degenerate_rows(kernels, temperature):
    logits = torch.zeros(4, 21)
    logits[0], logits[1, 20], logits[2, 5], logits[3, 6] = -math.inf, math.nan, math.inf, torch.finfo().max
    for implementation in (kernels, ORACLE):
        assert implementation.sample(logits.clone(), [Draw(temperature, 0, 0.9, 0, 1 - 2**-53)] * 4) == [-1, -1, 5, 6]


@pytest.mark.parametrize("top", [0, 5, 1003])
@pytest.mark.parametrize("normalise", [True, False])
def test_score(kernels, top, normalise):
    logits = (torch.randn(6, 1003) * 30).round() / 8  # with ties
    logits[1, ::2], logits[2, 9] = -math.inf, math.inf
    ids = torch.randint(1003, (6, 2))
    assert_close(kernels.score(logits, ids, top, normalise), ORACLE.score(logits, ids, top, normalise))
