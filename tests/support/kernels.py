"""Lets tests call any back end with tensors on the host."""

import math

import numpy as np
import pytest
import torch

from spanwise.cache.specs import PAGE, page_shape
from spanwise.core.readout import LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.cpu.library import FASTEST_FIRST
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import HeadNorms, LowRank, PagedKV, RecurrentState
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.kernels.torch_arrays import to_array, to_tensor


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


def attend(on, spec, dtype, sequences, steps, rotary_dim=0, norms=None, causal=True):
    """Feeds each step's (sequence, start, stop) runs to a cache full of NaN. Gives each sequence's rows."""
    counts = [math.ceil(len(qkv) / PAGE) for qkv in sequences]
    pages = torch.randperm(sum(counts)).tolist()
    shape = len(pages), *page_shape(spec.num_kv_heads, spec.head_dim, dtype.itemsize)
    cache = on.strided(torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype))  # NaN scales
    norms = None if norms is None else HeadNorms(on.buffer(norms), 0.1)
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
        mixed = on.attend(qkv, angles, spec, kv, norms)
        for (which, start, stop), own in zip(runs, mixed.split([run[2] - run[1] for run in runs]), strict=True):
            outputs[which][start:stop] = own
    return outputs


def check_causal_conv(on, size, has_bias):
    """Two sequences against PyTorch's convolution: whole, and then resumed from a state that was stored mid-run."""
    x, weight, bias = torch.randn(2, 9, 21), torch.randn(size, 21), torch.randn(21) if has_bias else None
    expected = torch.conv1d(x.mT, weight.T[:, None], bias, padding=size - 1, groups=21)[:, :, :9].mT
    states = on.strided(torch.cat([torch.zeros(1, size - 1, 21), torch.full((3, size - 1, 21), math.nan)]))

    def step(rows, reads, writes):
        return on.causal_conv(torch.cat(rows), weight, bias, RecurrentState(states, *on.columns(reads, writes)))

    whole = step([*x], ([0] + [-1] * 8) * 2, [1, *[-1] * 12, 2, *[-1] * 4]).view(2, 9, 21)
    torch.testing.assert_close(whole, expected)
    assert torch.equal(step([x[1, 5:6], x[0, 1:3]], [2, 1, -1], [3, -1, -1]), torch.cat([whole[1, 5:6], whole[0, 1:3]]))
    assert torch.equal(step([x[1, 6:]], [3, -1, -1], [-1] * 3), whole[1, 6:])


def check_elementwise(on):
    x, times, plus = torch.randn(3, 4, 37)
    torch.testing.assert_close(on.elementwise(x, "gelu", times, plus), torch.nn.functional.gelu(x) * times + plus)
    assert torch.equal(on.elementwise(x, times=times), x * times)
    assert torch.equal(on.elementwise(x, plus=plus), x + plus)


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
