"""Edits logits in place, with one program for each row."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.triton.launching import await_inputs, launch
from spanwise.kernels.triton.sampling import INFINITY, column_peaks, row_sizes


def adjust(logits: Tensor, edits: list[Tensor]) -> None:
    """`edits` are the fields of `LogitEdits`."""
    launch(_adjust, (len(edits[0]),), logits, *edits, edits[1].shape[1], **row_sizes(logits))


def guide(logits: Tensor, negative: Tensor, scales: Tensor) -> None:
    launch(_guide, (len(logits),), logits, negative, scales, **row_sizes(logits))


@triton.jit(do_not_specialize=["mask_bytes"])
def _adjust(
    logits: Value, index: Value, masks: Value, bias_ids: Value, biases: Value, seen_ids: Value, seen_counts: Value,
    penalties: Value, mask_bytes: Value, count: Value, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    edit, lanes = tl.program_id(0), tl.arange(0, AT_ONCE)
    entry = index + 4 * edit
    row, mask = logits + tl.load(entry) * count, tl.load(entry + 1)
    for start in range(0, tl.where(mask < 0, 0, count), AT_ONCE):
        ids = start + lanes
        bits = tl.load(masks + mask * mask_bytes + ids // 8, ids < count, 255).to(tl.int32)
        tl.store(row + ids, -INFINITY, bits >> ids % 8 & 1 == 0)
    begin, end = tl.load(entry - 2, edit > 0, 0), tl.load(entry + 2)
    for BANNING in tl.static_range(2):  # a banned id may have a bias too
        for start in range(begin, end, AT_ONCE):
            ids = tl.load(bias_ids + start + lanes, start + lanes < end, 0)
            added = tl.load(biases + start + lanes, start + lanes < end, 0.0)
            is_due = (start + lanes < end) & (added == -INFINITY if BANNING else added != -INFINITY)
            tl.debug_barrier()
            values = added if BANNING else tl.load(row + ids, is_due, 0.0) + added
            tl.store(row + ids, values, is_due)
    repetition, frequency = tl.load(penalties + 3 * edit), tl.load(penalties + 3 * edit + 1)
    presence, end = tl.load(penalties + 3 * edit + 2), tl.load(entry + 3)
    for start in range(tl.load(entry - 1, edit > 0, 0), end, AT_ONCE):
        live = start + lanes < end
        ids, times = tl.load(seen_ids + start + lanes, live, 0), tl.load(seen_counts + start + lanes, live, 0.0)
        tl.debug_barrier()
        values = tl.load(row + ids, live, 0.0)
        values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        tl.store(row + ids, values - tl.where(times > 0, times * frequency + presence, 0.0), live)


@triton.jit
def _peak_and_log_mass(row: Value, count: Value, AT_ONCE: tl.constexpr) -> tuple[Value, Value]:
    peak, masses = tl.max(column_peaks(row, count, AT_ONCE)[0]), tl.full((AT_ONCE,), 0, tl.float32)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        masses += tl.exp(tl.load(row + ids, ids < count, -INFINITY) - peak)
    return peak, tl.log(tl.sum(masses))


@triton.jit
def _guide(logits: Value, negative: Value, scales: Value, count: Value, AT_ONCE: tl.constexpr) -> None:
    await_inputs()
    index = tl.program_id(0).to(tl.int64)
    row, other_row, scale = logits + index * count, negative + index * count, tl.load(scales + index)
    peak, log_mass = _peak_and_log_mass(row, count, AT_ONCE)
    other_peak, other_log_mass = _peak_and_log_mass(other_row, count, AT_ONCE)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        own = tl.load(row + ids, ids < count, 0.0) - peak - log_mass
        other = tl.load(other_row + ids, ids < count, 0.0) - other_peak - other_log_mass
        tl.store(row + ids, (own - other) * scale + other, ids < count)
