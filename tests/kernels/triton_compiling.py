"""Compiles the kernels ahead of time, as the backend would launch them on an 8B model. It needs no GPU.

Run as a script, without TRITON_INTERPRET, it prints a line of JSON for each variant.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from spanwise.cache.specs import page_shape
from spanwise.core.readout import LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import (
    ACTIVATIONS,
    NO_TERMS,
    AttentionSpec,
    DeltaNetSpec,
    DeltaNetWeights,
    HeadNorms,
    PagedKV,
    RecurrentState,
    RotaryAxes,
    RowEdits,
    ScoreTerms,
)
from spanwise.kernels.logit_edits import LogitEdits
from spanwise.kernels.triton import attention, attention_maps, grouped, heads, linear, logits, recurrent, rows, sampling
from spanwise.kernels.triton.packing import Coding, DeviceMatrix

F32, F16, BF16, I8 = torch.float32, torch.float16, torch.bfloat16, torch.int8


def empty(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype)  # never written, so it takes no memory


def matrix(kind, extras=False, activation="identity", gated=False, size=4096):
    bits, bias = kind if isinstance(kind, int) else 0, empty(size) if extras else None
    tensors = [empty(size, size, dtype=torch.uint8 if bits else kind), None, None, None]
    if bits:
        tensors[1:] = (
            (empty(1), empty(1, dtype=F16), empty(size, dtype=torch.int32))
            if extras
            else (empty(1, dtype=F16), None, None)
        )
    return DeviceMatrix(*tensors, bias, size, size, size, Coding(bits, 8 * (not extras)), activation, gated)


def matmul(count, weights, exact=False):
    extra = None if weights.bias is None else empty(count, weights.outputs)
    linear.linear(empty(count, weights.inputs), weights, extra, extra, empty(count, weights.width), exact, True)


def picked(count, weights, exact=False):
    tables = grouped.tables_of([weights], torch.device("cpu"))
    grouped.grouped_matmul(
        empty(count, 4096), [weights], tables, empty(count, 2, dtype=torch.int32), 4096, False, exact
    )


def attend(spec, dtype, exact=False, extras=False, counts=(2, 64, 2048)):
    cache = empty(2, *page_shape(spec.num_kv_heads, spec.head_dim, dtype.itemsize), dtype=dtype)
    kv = PagedKV(*map(Buffer, (cache, *empty(4, 2, dtype=torch.int32))))
    angles = None if exact else Buffer(empty(2, spec.head_dim // 2 if extras else spec.head_dim))
    norms = HeadNorms(Buffer(empty(2)), 1e-6, True) if extras else None
    terms = ScoreTerms(Buffer(empty(2)), Buffer(empty(2, 9))) if extras else NO_TERMS
    for count in counts:
        qkv = empty(count, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        queries = heads.query_buffer(qkv, spec, kv, exact)
        heads.prepare_heads(qkv, angles, spec, kv, norms, queries, writes=True)
        attention.attend(queries, spec, kv, terms, exact)
    attention_maps.attention_map(heads.query_buffer(qkv, spec, kv, True), spec, kv, 2, terms)


def row_kernels(extras):
    x, extra = empty(2, 4096), empty(2, 4096) if extras else None
    rows.norm(x, x, extra, 1e-6, extra)
    rows.elementwise(x, "gelu", extra, extra, 1, 1, x)
    columns = [*map(Buffer, empty(3, 2, dtype=torch.int32))]
    state, weights = RecurrentState(Buffer(empty(2, 2, 4096)), 0, *columns), DeltaNetWeights(*[Buffer(x)] * 4)
    recurrent.causal_conv(x, empty(3, 4096), extra, state)
    recurrent.gated_delta_net(x, x, DeltaNetSpec(16, 32, *[32 if extras else 128] * 2, 4, 1e-6), weights, state)
    rows.steer(x, 1, RowEdits(Buffer(x), Buffer(x), *columns[:2]))
    rows.route(empty(2, 128), 8, extras, extra)
    rows.moe_combine(x, empty(2, 2), extra)
    rows.rotary_angles(empty(2, dtype=torch.int32), empty(64), 1, RotaryAxes(*columns) if extras else None)


def sample(vocabulary):
    sampling.sample(empty(1, vocabulary), empty(1, 5, dtype=torch.float64))
    logits.guide(*[empty(1, vocabulary)] * 3)
    logits.adjust(empty(1, vocabulary), [*map(torch.from_numpy, LogitEdits.of([LogitEdit(0)]))])
    sampling.score(empty(1, vocabulary), torch.zeros(1, 1, dtype=torch.int64), 0, True)


def representative():
    """Every kernel once, and the matmul in the tiles of decode and of prefill."""
    yield "bfloat16", lambda: [matmul(count, matrix(BF16)) for count in (1, 2048)]
    yield "chosen", lambda: picked(1, matrix(4, True, "silu", True))
    yield "lookup", lambda: linear.lookup(matrix(8), 1, empty(2, dtype=torch.int32))
    yield "attention", lambda: attend(AttentionSpec(32, 8, 128, 0.1), F16)
    yield "rows", lambda: row_kernels(True)
    yield "sampling", lambda: sample(512)


def every_variant():
    for kind, exact, extras in itertools.product((BF16, F16, F32, 8, 4), (False, True), (False, True)):
        weights = matrix(kind, extras, "silu" if extras else "identity", extras)
        yield f"{kind} {exact=} {extras=}", lambda w=weights, e=exact: [matmul(n, w, e) for n in (1, 100, 2048)]
        yield f"chosen {kind} {exact=} {extras=}", lambda w=weights, e=exact: [picked(n, w, e) for n in (1, 2048)]
    for activation in ACTIVATIONS:
        yield activation, lambda name=activation: matmul(1, matrix(BF16, False, name))
    for bits in (8, 4):
        for coding in Coding(bits, is_float=True), Coding(bits, 0, bits // 4, has_minimums=True):
            codes = replace(
                matrix(bits), coding=coding, scales=empty(1), offsets=empty(1) if coding.has_minimums else None
            )
            yield str(coding), lambda w=codes: [matmul(count, w) for count in (1, 100, 2048)]
            yield f"chosen {coding}", lambda w=codes: [picked(count, w) for count in (1, 2048)]
    yield "one weight", lambda: matmul(1, DeviceMatrix(empty(16, 64), *[None] * 4, 1, 1, 64, Coding(), "gelu", False))
    for bits, extras in itertools.product((8, 4), (False, True)):
        yield "lookup", lambda b=bits, e=extras: linear.lookup(matrix(b, e), 1, empty(2, dtype=torch.int32))
    for dim, (dtype, exact) in itertools.product(
        (6, 64, 80, 128, 256, 512), ((F16, 0), (BF16, 0), (I8, 0), (F32, 0), (F32, 1))
    ):
        heads = AttentionSpec(32, 8, dim, 0.1, *((4096, 50) if dim in (80, 256) else ()))
        yield f"attention {dim} {dtype} {exact=}", lambda h=heads, d=dtype, e=exact: attend(h, d, e, h.window)
    for queries, keys, window in ((12, 12, 1), (28, 4, 0), (71, 1, 0)):
        heads = AttentionSpec(queries, keys, 64, 0.1, window)
        yield f"attention {queries}/{keys}", lambda h=heads: [attend(h, F16, exact) for exact in (False, True)]
    for extras in (False, True):
        yield "rows", lambda e=extras: row_kernels(e)
    for vocabulary in (1, 50257, 128256):
        yield "sampling", lambda size=vocabulary: sample(size)


def resources(binary):
    """Registers, and the bytes of stack that hold what does not fit in them."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return {"registers": int(registers), "stack": int(stack)}


def main(selection, architecture):
    def compile_instead(kernel, grid, *arguments, **settings):
        options = {"enable_fp_fusion": False, "launch_pdl": architecture >= 90}
        compiled = kernel.warmup(*arguments, grid=grid, **settings, **options)
        ptx = compiled.asm["ptx"]
        # A wide instruction's name holds its count of rows, which changes no sum.
        sums = {re.sub(r"m64n\d+", "m64", name) for name in re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S+", ptx)}
        facts = {"case": case, "kernel": kernel.__name__, "sm": architecture, "shared": compiled.metadata.shared}
        facts |= {"sums": sorted(sums), "order": sorted(set(re.findall(r"kWidth = \d+", compiled.asm["ttgir"])))}
        print(json.dumps(facts | {"prefetches": "cp.async" in ptx, **resources(compiled.asm["cubin"])}))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    attention.capability = linear.capability = lambda _: architecture
    for module in (attention, attention_maps, grouped, heads, linear, logits, recurrent, rows, sampling):
        module.launch = compile_instead
    for case, run in {"representative": representative, "all": every_variant}[selection]():  # noqa: B007
        run()


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        main(sys.argv[1], int(argument))
