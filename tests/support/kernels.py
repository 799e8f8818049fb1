"""Lets tests call any back end with tensors on the host."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from spanwise.cache.specs import PAGE, page_shape
from spanwise.core.readout import LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.cpu.library import FASTEST_FIRST
from spanwise.kernels.dtypes import FLOAT_TYPES
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import (
    NO_TERMS,
    AttentionSpec,
    DeltaNetSpec,
    DeltaNetWeights,
    HeadNorms,
    LowRank,
    PagedKV,
    RecurrentState,
    RotaryAxes,
    RowEdits,
    ScoreTerms,
)
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.kernels.torch_arrays import to_array, to_tensor
from spanwise.layers.delta_net import state_spec


def lazy(*tensors):
    return [LazyTensor.of(to_array(tensor)) for tensor in tensors]


def quantised(values, scales, zeros, order, in_features, bits):
    arrays = (None if tensor is None else to_array(tensor) for tensor in (values, scales, zeros, order))
    return QuantisedWeight(*arrays, in_features, bits)


class OnTensors:
    def __init__(self, kernels):
        self.kernels = kernels

    def __getattr__(self, name):
        def call(*arguments, **options):
            options = {key: self.buffer(value) for key, value in options.items()}
            return self.tensor(getattr(self.kernels, name)(*map(self.buffer, arguments), **options))

        return call

    def buffer(self, value):
        return self.kernels.upload(to_array(value)) if isinstance(value, torch.Tensor) else value

    def tensor(self, value):
        if type(value) is tuple:
            return tuple(map(self.tensor, value))
        value = self.kernels.download(value) if isinstance(value, Buffer) else value
        return to_tensor(value) if isinstance(value, np.ndarray) else value

    def pack(self, weights, bias=None, *ending):
        return self.kernels.pack(weights, None if bias is None else to_array(bias), *ending)

    def score(self, logits, ids, top, normalise):
        return self.tensor(self.kernels.score(self.buffer(logits), to_array(ids), top, normalise))

    def sampled(self, logits, draws):
        """The tokens, and what is left of a copy of the logits."""
        return self.kernels.sample(copy := self.buffer(logits.clone()), draws), self.tensor(copy)

    def columns(self, *columns):
        return [self.buffer(torch.tensor(column, dtype=torch.int32)) for column in columns]

    def strided(self, values):
        """A buffer of these values, whose rows lie apart as a cache's do."""
        array = to_array(torch.stack([values, values], 1))
        memory, size = self.kernels.upload(array.view(np.uint8).ravel()), array[0, 0].nbytes
        return self.kernels.view(memory, 2 * size, size, values.shape[1:], array.dtype)


ORACLE = OnTensors(ReferenceKernels(1))
every_set = pytest.mark.parametrize("kernels", FASTEST_FIRST, indirect=True)


def attend(on, spec, dtype, sequences, steps, rotary_dim=0, norms=None, causal=True, terms=NO_TERMS):
    """Feeds each step's (sequence, start, stop) runs to a cache full of NaN. Gives each sequence's rows.

    With sinks, values get a norm too, and `attend` is given only the queries.
    """
    counts = [math.ceil(len(qkv) / PAGE) for qkv in sequences]
    pages = torch.randperm(sum(counts)).tolist()
    shape = len(pages), *page_shape(spec.num_kv_heads, spec.head_dim, dtype.itemsize)
    cache = on.strided(torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype))  # NaN scales
    norms = None if norms is None else HeadNorms(on.buffer(norms), 0.1, values=terms.sinks is not None)
    terms = ScoreTerms(*map(on.buffer, terms))
    outputs = [torch.zeros(len(qkv), spec.num_heads * spec.head_dim) for qkv in sequences]
    for runs in steps:
        rows = [
            (at, at + 1 if causal else stop, sum(counts[:which]))
            for which, start, stop in runs
            for at in range(start, stop)
        ]
        kv = PagedKV(cache, *on.columns(*zip(*rows, strict=True), pages))
        qkv = torch.cat([sequences[which][start:stop] for which, start, stop in runs])
        angles = on.rotary_angles(kv.cache_positions, torch.linspace(0.01, 1, rotary_dim // 2)) if rotary_dim else None
        on.write_kv(qkv, angles, spec, kv, norms)
        queries = qkv if terms.sinks is None else qkv[:, : spec.num_heads * spec.head_dim].contiguous()
        mixed = on.attend(queries, angles, spec, kv, norms, terms)
        for (which, start, stop), own in zip(runs, mixed.split([run[2] - run[1] for run in runs]), strict=True):
            outputs[which][start:stop] = own
    return outputs


def check_attention_terms(on, dim, tolerance, length=300):
    """Sinks, a position bias and limits on both sides: against the oracle, and then decoding against prefill."""
    heads, terms = AttentionSpec(4, 2, dim, dim**-0.5), ScoreTerms(torch.randn(4) * 3, torch.randn(4, 2 * length - 1))
    qkv, norms, whole = [torch.randn(length, 8 * dim)], torch.rand(2, dim) + 0.5, [[(0, 0, length)]]

    def run(on, spec, steps, causal):
        return attend(on, spec, torch.float32, qkv, steps, dim // 2, norms, causal, terms)[0]

    for spec in (replace(heads, window=20, lookahead=19), replace(heads, lookahead=0)):
        found = run(on, spec, whole, causal=False)
        torch.testing.assert_close(found, run(ORACLE, spec, whole, causal=False), atol=tolerance, rtol=0)
    assert torch.equal(run(on, heads, [[(0, 0, length - 1)], [(0, length - 1, length)]], causal=True), found)


def check_attention_map(on, dtype, tolerance, length=45):
    """The map times the values is what `attend` gives, and a row's map is the same alone and at any length."""
    heads, terms = AttentionSpec(4, 2, 20, 0.2), ScoreTerms(torch.randn(4), torch.randn(4, 2 * length - 1))
    qkv, norms = torch.randn(length, 8 * 20), HeadNorms(on.buffer(torch.rand(2, 20) + 0.5), 0.1)
    values = qkv[:, 6 * 20 :].view(length, 2, 20).repeat_interleave(2, 1)
    shape = 4, *page_shape(2, 20, dtype.itemsize)
    cache = on.strided(torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype))

    def inputs(rows):
        kv = PagedKV(cache, *on.columns(rows, [row + 1 for row in rows], [1] * len(rows), [0, 3, 1, 2]))
        return qkv[rows], on.rotary_angles(kv.cache_positions, torch.linspace(0.01, 1, 8)), kv

    for spec, own in (heads, NO_TERMS), (replace(heads, window=19, softcap=2), ScoreTerms(*map(on.buffer, terms))):
        rows, angles, kv = inputs(list(range(length)))
        on.write_kv(rows, angles, spec, kv, norms)
        found = on.attention_map(rows, angles, spec, kv, length + 3, norms, own).view(length, 4, -1)
        mixed = torch.einsum("rhp,phd->rhd", found[..., :length], values).flatten(1)
        torch.testing.assert_close(mixed, on.attend(rows, angles, spec, kv, norms, own), atol=tolerance, rtol=0)
        assert not found.transpose(0, 1).triu(1).any()
        rows, angles, kv = inputs([30])
        alone = on.attention_map(rows, angles, spec, kv, 31, norms, own).view(4, 31)
        torch.testing.assert_close(alone, found[30, :, :31], atol=1e-6 if on is ORACLE else 0, rtol=0)


def check_steer(on):
    x, vectors = torch.randn(4, 37), torch.randn(3, 37)
    x[3, 5] = math.nan
    factors = torch.tensor([[1, 2, 0], [1, 0, -0.5], [0, 3, 0]])
    # Two lists, for two layers: slots 0 and 1 at the second; and slot 0 at the first, then slot 2 at the second.
    table = [7, 3, 3, 5, 0, 1, 3, 4, 5, 0, 2]
    edits = RowEdits(on.buffer(vectors), on.buffer(factors), *on.columns([1, -1, 1, 6], table))
    first, second, added = x.clone(), x.clone(), x[::2] + 2 * vectors[0]
    first[3] += 2 * vectors[0]
    second[::2], second[3] = added - 0.5 * (added @ vectors[1])[:, None] * vectors[1], 3 * vectors[2]
    for layer, expected in enumerate([first, second]):
        found = on.steer(x, layer, edits)
        torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-4, rtol=1e-5)
        assert torch.equal(found[1], x[1])


def check_guide_logits(on):
    logits, negative, scales = torch.randn(3, 203) * 4, torch.randn(3, 203) * 4, torch.tensor([0, 1.5, -2])
    on.kernels.guide_logits(found := on.buffer(logits.clone()), on.buffer(negative), scales.numpy())
    expected = torch.lerp(negative.log_softmax(1), logits.log_softmax(1), scales[:, None])
    torch.testing.assert_close(on.tensor(found), expected, atol=1e-4, rtol=0)


def check_convert(on):
    values = torch.randn(7, 4999)
    for source in (torch.float32, torch.float16, torch.bfloat16):
        for name, dtype in FLOAT_TYPES.items():
            on.kernels.convert(to_array(values.to(source)), out := np.empty(values.shape, dtype))
            assert torch.equal(to_tensor(out), values.to(source).to(getattr(torch, name)))


def check_repack(on, dtype):
    """New values land in the same matrix, and give what a fresh one gives."""
    (old, new), (old_bias, bias), x = torch.randn(2, 2, 24, 40).to(dtype), torch.randn(2, 48), torch.randn(3, 40)
    new = (old + new / 100).to(dtype)
    matrix = on.pack(lazy(*old), old_bias, "silu", True)
    assert on.kernels.repack(matrix, lazy(*new), to_array(bias), "silu", True) is matrix
    assert torch.equal(on.linear(x, matrix), on.linear(x, on.pack(lazy(*new), bias, "silu", True)))
    other = lazy(*new.to(torch.float32 if dtype != torch.float32 else torch.bfloat16))
    matrix = on.kernels.repack(matrix, other, to_array(bias), "silu", True)
    assert torch.equal(on.linear(x, matrix), on.linear(x, on.pack(other, bias, "silu", True)))


def recurrent_steps(on, heads, size, kernel):
    """Runs two sequences of 9 rows whole, and checks that they resume to the bit from states stored mid-run.

    `kernel(rows, state)` computes some of the 18 rows. A state's heads lie in scattered blocks, after another layer's.
    """
    count = heads // 2 + 1
    memory = on.strided(torch.cat([torch.zeros(1, 2, size), torch.full((3 * count, 2, size), math.nan)]))
    table = [0] * count + (torch.randperm(3 * count) + 1).tolist()

    def step(rows, *states):
        offsets = ([at * count if at >= 0 else -1 for at in own] for own in states)
        return kernel(rows, RecurrentState(memory, 1, *on.columns(*offsets, table)))

    whole = step(list(range(18)), ([0] + [-1] * 8) * 2, [1, *[-1] * 12, 2, *[-1] * 4])
    for rows, *states in ([14, 1, 2], [2, 1, -1], [3, -1, -1]), ([15, 16, 17], [3, -1, -1], [-1] * 3):
        tolerance = 1e-5 if on is ORACLE else 0  # PyTorch's last bits depend on the shapes
        torch.testing.assert_close(step(rows, *states), whole[rows], atol=tolerance, rtol=0)
    return whole


def check_causal_conv(on, size, has_bias):
    x, weight, bias = torch.randn(2, 9, 21), torch.randn(size, 21), torch.randn(21) if has_bias else None
    expected = torch.conv1d(x.mT, weight.T[:, None], bias, padding=size - 1, groups=21)[:, :, :9].mT.flatten(0, 1)
    found = recurrent_steps(
        on, 1, 16 * 21, lambda rows, state: on.causal_conv(x.flatten(0, 1)[rows], weight, bias, state)
    )
    torch.testing.assert_close(found, expected)


def check_gated_delta_net(on, *sizes):
    spec = DeltaNetSpec(*sizes, 1e-6)
    channels, heads = spec.num_key_heads * spec.head_channels, spec.num_value_heads
    qkvz, gates = torch.randn(18, channels + heads * spec.value_dim), torch.randn(18, 2 * heads) * 3
    weights = torch.randn(spec.conv_size, channels), torch.rand(heads), torch.randn(heads), torch.randn(spec.value_dim)

    def run(on):
        own = DeltaNetWeights(*map(on.buffer, weights))
        size = state_spec(spec).head_bytes // 4
        return recurrent_steps(
            on,
            spec.num_key_heads,
            size,
            lambda rows, state: on.gated_delta_net(qkvz[rows], gates[rows], spec, own, state),
        )

    torch.testing.assert_close(run(on), run(ORACLE), atol=1e-4, rtol=1e-4)


def check_elementwise(on):
    x, times, plus = torch.randn(3, 4, 37)
    torch.testing.assert_close(on.elementwise(x, "gelu", times, plus), torch.nn.functional.gelu(x) * times + plus)
    torch.testing.assert_close(on.elementwise(x, "tanh", scale=0.5, factor=3), (x / 2).tanh() * 3)
    assert torch.equal(on.elementwise(x, times=times), x * times)
    assert torch.equal(on.elementwise(x, plus=plus), x + plus)
    assert torch.equal(on.take_columns(x, 3, 20), x[:, 3:20])


def check_scaled_routing_and_rotary_axes(on):
    logits, scales = torch.randn(3, 11), torch.rand(11)
    (choices, weights), (_, plain) = on.route(logits, 4, True, scales), on.route(logits, 4, True)
    torch.testing.assert_close(weights, plain * scales[choices])
    positions, choices, frequencies = [[1, 2], [30, 40], [500, 600]], [0, 1, 2, 0, 2], torch.rand(5)
    usual, *axes = on.columns(*positions, choices)
    angles = torch.tensor(positions)[choices].T * frequencies
    expected = torch.cat([angles.cos(), angles.sin()], 1)
    torch.testing.assert_close(on.rotary_angles(usual, frequencies, 1, RotaryAxes(*axes)), expected)


def check_adjust_logits(on):
    logits, allowed = torch.randn(5, 203), torch.rand(203) > 0.3
    logits[3, 8] = math.inf
    mask = np.packbits(allowed.numpy(), bitorder="little")

    def pair(ids, values):
        return np.array(ids, np.int32), np.array(values, np.float32)

    seen = pair(range(20, 60), [0, 1, 2, 5] * 10)
    edits = [
        LogitEdit(3, None, [pair([202, 8], [1.5, 2]), pair([8, 9, 9], [-math.inf] * 3)]),
        LogitEdit(0, mask, [pair([21], [4])], seen, (1.3, 0.5, -0.25)),
        LogitEdit(4, ~mask),
        LogitEdit(1, seen=pair([], []), penalties=(2, 1, 1)),
    ]
    expected, counts = logits.clone(), torch.from_numpy(seen[1])
    expected[3, 202] += 1.5
    expected[0, 21] += 4
    expected[3, 8:10], expected[0, ~allowed], expected[4, allowed] = -math.inf, -math.inf, -math.inf
    part = expected[0, 20:60]
    part[:] = torch.where(part > 0, part / 1.3, part * 1.3) - (counts * 0.5 - 0.25) * (counts > 0)
    on.kernels.adjust_logits(found := on.buffer(logits), edits)
    torch.testing.assert_close(on.tensor(found), expected)


def check_lora_slots(on, tolerance):
    """Slots are assigned, replaced and emptied, and a row's result does not depend on the others."""

    def update(ranks, size=1.0):
        pairs = zip(ranks, (37, 16, 5), strict=True)
        drawn = ((torch.randn(rank, 21) * size, torch.randn(outputs, rank) / size) for rank, outputs in pairs)
        return [LowRank(down.numpy(), up.numpy()) for down, up in drawn]

    updates = [update((4, 0, 20)), None, update((0, 1, 0)), update((16, 16, 16), 1e-9), update((2, 2, 2), 1e7)]
    updates[4][0].up.fill(0)
    packed = [parts and on.kernels.pack_lora(parts) for parts in updates]
    slots = on.kernels.lora_slots(5, 21, 58, list(filter(None, packed)))
    for slot, own in [(1, packed[0]), (2, packed[3]), *enumerate(packed)]:
        slots.assign(slot, own)
    x, choices = torch.randn(36, 21), [0] * 12 + [-1, 0, 1, 2, 3, 4] * 4
    whole = on.tensor(slots(on.buffer(x), *on.columns(choices)))
    for row, choice in enumerate(choices):
        parts = updates[choice] if choice >= 0 else None
        expected = np.concatenate([up @ (down @ x[row].numpy()) for down, up in parts]) if parts else np.zeros(58)
        np.testing.assert_allclose(whole[row], expected, atol=tolerance, rtol=0)
    return whole, on.tensor(slots(on.buffer(x[-2:]), *on.columns(choices[-2:]))), on.tensor(slots(on.buffer(x[:3]), 0))
