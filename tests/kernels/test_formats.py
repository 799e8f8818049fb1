"""The packed weight formats on every native kernel set. The `gguf` package is the reference for ggml's blocks."""

import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from spanwise.core.errors import CheckpointError
from spanwise.kernels.cpu import panels
from spanwise.kernels.formats.blocks import BLOCK_TYPES
from spanwise.kernels.formats.fp8 import Fp8Tensor
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.formats.lazy_tensor import LazyTensor, Origin
from spanwise.kernels.formats.portable_blocks import PortableBlocksFormat
from spanwise.kernels.formats.rounding import InputHints
from spanwise.kernels.formats.selection import format_for
from spanwise.kernels.torch_arrays import to_array
from tests.support.kernels import ORACLE, every_set, lazy

TYPES = {kind.name: kind for kind in BLOCK_TYPES.values()}


def random_blocks(name, outputs, inputs):
    """Random bytes, so every code and scale occurs. Blocks with huge or tiny scales are drawn again."""
    kind, count = TYPES[name], outputs * inputs // TYPES[name].weights
    blocks = torch.randint(256, (64 * count, kind.bytes), dtype=torch.uint8).numpy()
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).max(1)
    data = blocks[(peaks > 1e-2) & (peaks < 4)][:count].reshape(outputs, inputs // kind.weights * kind.bytes)
    return LazyTensor.of_blocks(kind, (outputs, inputs), lambda: data)


def values(*parts):
    return ORACLE.lookup(ORACLE.pack(list(parts)), list(range(sum(part.shape[0] for part in parts))))


def all_rows(kernels, matrix):
    return kernels.lookup(matrix, list(range(matrix.rows)))


def in_bytes(x):
    """The product is exact, as in a fused multiply-add: a rounded one would differ next to a tie."""
    groups = x.unflatten(1, (-1, GROUP))
    peaks = groups.abs().amax(2, keepdim=True).clamp(min=1e-20)
    return ((groups.double() * (torch.tensor(127.0) / peaks)).round() * peaks / 127).flatten(1)


def assert_independent_of_the_batch(kernels, x, matrix):
    whole = kernels.linear(x, matrix)
    for rows in (1, 2, 3, 4, 6, 9, 13):
        kernels.kernels.threads = 1 + rows % 3
        assert torch.equal(kernels.linear(x[-rows:], matrix), whole[-rows:])
    return whole


def test_block_types_have_the_ids_and_sizes_of_the_gguf_package():
    for number, kind in BLOCK_TYPES.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert (kind.name, kind.weights, kind.bytes) == (theirs.name, *gguf.GGML_QUANT_SIZES[theirs])


@every_set
@pytest.mark.parametrize("name", TYPES)
def test_blocks_keep_their_values(kernels, name):
    part, x = random_blocks(name, 70, 512), torch.randn(51, 512)  # enough rows for AMX
    x[0], x[1], x[2] = 3, -3, 0  # the largest sums, and none
    matrix, weights = kernels.pack([part]), values(part)
    assert torch.equal(all_rows(kernels, matrix), weights)
    for kernels.kernels._allow_low_precision, seen in ((False, x), (True, in_bytes(x))):
        expected = (seen.double() @ weights.double().T).float()
        assert_close(assert_independent_of_the_batch(kernels, x, matrix), expected, atol=5e-4, rtol=1e-5)


@pytest.mark.parametrize("name", TYPES)
def test_the_codes_for_a_gpu_equal_the_gguf_packages_values(name):
    part = random_blocks(name, 6, 512)
    codes = ORACLE.pack(PortableBlocksFormat([part]).encode([part], ORACLE.kernels))
    expected = gguf.dequantize(part.blocks.read(), gguf.GGMLQuantizationType[name])
    assert torch.equal(ORACLE.lookup(codes, list(range(6))), torch.from_numpy(expected))


@every_set
@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0", "Q5_K", "Q6_K", "IQ4_NL"])
@pytest.mark.parametrize("byte", [0x00, 0xFF])
def test_the_extreme_codes_do_not_overflow(kernels, name, byte):
    kind, x = TYPES[name], torch.ones(2, 256) * torch.tensor([[1], [-1]])
    blocks = np.full((256 // kind.weights, kind.bytes), byte ^ 0x80 * (name == "Q8_0"), np.uint8)
    scales = {"Q6_K": np.s_[192:], "Q5_K": np.s_[:16]}.get(name, np.s_[:2])
    blocks[:, scales] = 0x21
    part = LazyTensor.of_blocks(kind, (1, 256), lambda: blocks.reshape(1, -1))
    kernels.kernels._allow_low_precision = True
    assert_close(kernels.linear(x, kernels.pack([part])), x @ values(part).T)


@pytest.mark.parametrize("name", TYPES)
def test_blocks_take_the_memory_that_is_stated(kernels, name):
    part = random_blocks(name, 64, 256)
    assert kernels.pack([part]).bytes == format_for([part], None, kernels.kernels, InputHints()).size
    is_widened = name.startswith(("Q2", "Q3", "IQ2", "IQ3"))
    assert is_widened or TYPES[name].layout.bits_per_weight <= 1.06 * TYPES[name].bits_per_weight


@pytest.mark.parametrize("name", ["Q4_1", "Q4_K", "Q6_K"])
@pytest.mark.parametrize(
    "columns", [slice(0, 40), slice(256, 512), slice(200, 300), np.array([300, 7, 511, 8])], ids=str
)
def test_blocks_may_be_cut_anywhere(kernels, name, columns):
    whole, rows = random_blocks(name, 9, 512), np.array([8, 0, 3])
    matrix, weights = kernels.pack([whole.rows(rows).columns(columns)]), values(whole)[rows][:, columns]
    x = torch.randn(5, weights.shape[1])
    assert torch.equal(all_rows(kernels, matrix), weights)
    assert_close(kernels.linear(x, matrix), x @ weights.T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "gated"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), False),
        (("Q5_0", torch.bfloat16, torch.float16), False),
        (("Q4_K", "Q4_K"), True),
        (("IQ4_XS", "Q5_K"), True),
        ((torch.float32, "Q8_0"), True),
    ],
    ids=str,
)
def test_a_fused_matrix_may_mix_formats(kernels, names, gated):
    parts = [
        random_blocks(name, 21, 256) if name in TYPES else lazy(torch.randn(21, 256).to(name))[0] for name in names
    ]
    rows, x = 21 * len(parts), torch.randn(14, 256) / 16
    bias, added, residual = torch.randn(rows), torch.randn(14, rows), torch.randn(14, rows // (1 + gated))
    ours, theirs = (
        own.linear(x, own.pack(parts, bias, "silu", gated), residual, added=added) for own in (kernels, ORACLE)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)

    choices = torch.tensor([[0, 1], [1, 0]] * 7, dtype=torch.int32)
    ours, theirs = (
        own.grouped_matmul(
            x, [own.pack(order, None, "silu", gated) for order in (parts, parts[::-1])], choices, len(residual.T)
        )
        for own in (kernels, ORACLE)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def bfloat16_of(kind, outputs=70, inputs=300):
    weights = torch.randn(outputs, inputs)
    if kind == "outliers":
        weights[torch.rand(weights.shape) < 0.004] *= 1e9
        weights[torch.rand(weights.shape) < 0.004] *= 1e-20
        weights[0, 0], weights[-1, -1], weights[5, :40] = 1e-39, -1e12, 1e-12
    elif kind == "pruned":
        weights *= torch.rand(weights.shape) < 0.5  # the zeros keep their signs
    elif kind == "spread":
        weights *= 2.0 ** torch.randint(-60, 60, weights.shape)
    return weights.bfloat16()


@every_set
@pytest.mark.parametrize("kind", ["usual", "outliers", "pruned", "spread"])
@pytest.mark.parametrize("allow_low_precision", [False, True])
def test_bfloat16_in_12_bits_gives_the_results_of_16(kernels, kind, allow_low_precision, monkeypatch):
    kernels.kernels._allow_low_precision, weights, x = allow_low_precision, bfloat16_of(kind), torch.randn(40, 300)
    matrix = kernels.pack(lazy(weights[:33], weights[33:]))
    monkeypatch.setattr(panels, "MAX_PANEL_WEIGHTS", 0)
    wide = kernels.pack(lazy(weights))
    assert matrix.bytes == wide.bytes if kind == "spread" else matrix.bytes < 0.8 * wide.bytes
    assert torch.equal(all_rows(kernels, matrix).view(torch.int32), weights.float().view(torch.int32))
    assert torch.equal(assert_independent_of_the_batch(kernels, x, matrix), kernels.linear(x, wide))


def test_every_bfloat16_value_survives_in_12_bits(kernels):
    weights = torch.randn(64, 1 << 17).bfloat16()
    weights.view(torch.int16).view(-1)[::128] = torch.arange(-(1 << 15), 1 << 15)
    matrix, rows = kernels.pack(lazy(weights)), list(range(64))
    assert matrix.bytes < 0.78 * weights.nbytes
    assert torch.equal(kernels.lookup(matrix, rows).view(torch.int32), weights.view(torch.int16).int() << 16)


def random_fp8(outputs, inputs, block):
    """Every byte but NaN, and the weights that PyTorch makes of them."""
    codes = torch.randint(127, (outputs, inputs), dtype=torch.uint8) | torch.randint(2, (outputs, inputs)).byte() << 7
    scales = torch.rand(math.ceil(outputs / block[0]), math.ceil(inputs / block[1])) / 200
    each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:outputs, :inputs]
    stored = Fp8Tensor(codes.numpy, scales.numpy, block, range(outputs), range(inputs))
    return LazyTensor.of_fp8(stored), codes.view(torch.float8_e4m3fn).float() * each


@every_set
@pytest.mark.parametrize("columns", [slice(300), slice(96, 290)], ids=str)
def test_fp8_keeps_its_values(kernels, columns):
    (whole, weights), bias, rows = random_fp8(90, 300, (20, 128)), torch.randn(70), torch.randperm(90)[:70].numpy()
    parts, weights = [whole.rows(own).columns(columns) for own in np.split(rows, [33])], weights[rows, columns]
    matrix, x = kernels.pack(parts, bias), torch.randn(51, weights.shape[1])
    assert torch.equal(all_rows(kernels, matrix), weights)
    narrowed = x.bfloat16() if kernels.kernels.has_bfloat16_dot else x
    for kernels.kernels._allow_low_precision, seen in ((False, x), (True, narrowed)):
        expected = (seen.double() @ weights.double().T + bias).float()
        assert_close(assert_independent_of_the_batch(kernels, x, matrix), expected, atol=1e-4, rtol=1e-5)


def test_every_fp8_byte_is_widened_as_pytorch_does_it(kernels):
    codes = torch.arange(256).byte().view(2, 128)
    stored = Fp8Tensor(codes.numpy, torch.ones(1, 1).numpy, (2, 128), range(2), range(128))
    found = all_rows(kernels, kernels.pack([LazyTensor.of_fp8(stored)]))
    assert_close(found, codes.view(torch.float8_e4m3fn).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("block", "bits"), [((128, 128), 8.25), ((1, 256), 8.25), ((1, 32), 9), ((8, 8), 32)])
def test_fp8_takes_the_memory_that_is_stated(kernels, block, bits):
    part = random_fp8(64, 256, block)[0]
    own = format_for([part], None, kernels.kernels, InputHints())
    assert kernels.pack(own.encode([part], kernels.kernels)).bytes == own.size == 64 * 256 * bits / 8


def rounded(kernels, parts, bits, **hints):
    """The matrix, and the weights that it stands for."""
    own = format_for(parts, bits, kernels.kernels, InputHints(**hints))
    matrix = kernels.pack(own.encode(parts, kernels.kernels))
    return matrix, kernels.linear(torch.eye(parts[0].shape[1]), matrix).T


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("bits", "most"), [(8, 0.006), (6, 0.02), (5, 0.043), (4, 0.085)])
def test_rounding_is_close_and_takes_any_width(kernels, dtype, bits, most):
    weights = torch.randn(40, 300).to(dtype)
    weights[3] = 0
    matrix, restored = rounded(kernels, lazy(weights[:9], weights[9:]), bits)
    assert most / 2 < error(restored, weights.float()) < most
    assert not restored[3].any()
    assert bits < 6 or torch.equal(all_rows(kernels, matrix), restored)


@every_set
@pytest.mark.parametrize("bits", [6, 5, 4])
def test_rounded_weights_meet_rounded_activations(kernels, bits):
    (matrix, weights), x = rounded(kernels, lazy(torch.randn(70, 75)), bits), torch.randn(51, 75)
    kernels.kernels._allow_low_precision = True
    assert 0 < error(assert_independent_of_the_batch(kernels, x, matrix), x @ weights.T) < 0.01


def test_the_rotation_absorbs_outliers(kernels):
    weights = torch.randn(512, 128) * torch.where(torch.rand(512, 128) < 0.03, 8, 1)
    assert error(rounded(kernels, lazy(weights), 4)[1], weights) < 0.8 * error(
        rounded(ORACLE, lazy(weights), 4)[1], weights
    )


def test_small_columns_keep_their_precision(kernels):
    weights = torch.randn(256, 64)
    weights[:, 5] /= 20
    assert error(rounded(kernels, lazy(weights), 4)[1][:, 5], weights[:, 5]) < 0.1


def test_the_values_of_an_attention_sink_stay_near_zero(kernels):
    weights, sink = torch.randn(192, 64), 100 * torch.eye(64)[5]
    weights[128:, 5] /= 100
    hinted, plain = (rounded(kernels, lazy(weights), 4, value_rows=rows)[1] for rows in (64, 0))
    assert error(hinted[128:] @ sink, weights[128:] @ sink) < 0.2 < 2 < error(plain[128:] @ sink, weights[128:] @ sink)


def test_a_down_projection_spends_its_precision_on_the_strong_neurons(kernels):
    weights, feeders = torch.randn(256, 64), torch.randn(2, 64, 37)
    feeders[:, 5] *= 4
    restored = rounded(kernels, lazy(weights), 4, feeders=lazy(*feeders))[1]
    assert error(restored[:, 5], weights[:, 5]) < 0.5 * error(restored[:, 6], weights[:, 6])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_sum_squares(kernels, dtype):
    weights = torch.randn(70, 75).to(dtype)
    assert_close(torch.from_numpy(kernels.kernels.sum_squares(to_array(weights))), weights.float().square().sum(1))


@pytest.mark.parametrize("bits", [8, 6, 4])
@pytest.mark.parametrize("bad", [math.nan, -math.inf, 1e30])
def test_weights_that_cannot_be_rounded_are_named(kernels, bits, bad):
    weights = torch.randn(3, 20, 75)
    weights[1, 7, 70] = bad
    parts = [replace(part, origin=Origin(name, part.shape)) for name, part in zip("qkv", lazy(*weights), strict=True)]
    for own in (kernels, ORACLE):
        with pytest.raises(CheckpointError, match=r"^k holds NaN or huge values"):
            rounded(own, parts, bits)
