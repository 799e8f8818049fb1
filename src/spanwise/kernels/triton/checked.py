"""Checks each Triton kernel against the reference before its first use on a GPU.

A compiler or a GPU that the kernels have never met can give wrong answers with no error. Such a kernel is replaced.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from spanwise.core.readout import Draw, LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import AttentionSpec, Batch, DeltaNetSpec, Forward
from spanwise.kernels.triton.backend import TritonKernels
from spanwise.kernels.triton.packing import DeviceMatrix
from spanwise.kernels.triton.reference import DeviceReference
from spanwise.kernels.triton.trials import Trial, Trials
from spanwise.utils.logs import logger

RIGHT, WRONG, UNBUILT, VARIES, UNKNOWN = "right", "wrong", "unbuilt", "varies", "unknown"
REPLACED = {WRONG, UNBUILT}
INSTEAD = "so the reference kernel runs in its place: slower, and not bit-identical across batches"
WARNINGS = {
    WRONG: f"fails its check on this GPU, {INSTEAD}",
    UNBUILT: f"cannot be built for this GPU, {INSTEAD}",
    VARIES: "is right on this GPU, but its last bits depend on the batch",
}


def _checked(name: str) -> Any:
    """The method that runs a kernel, or the reference if it failed its trial with such arguments."""

    def call(self: "CheckedKernels", *arguments: Any, **options: Any) -> Any:
        is_wrong = self._look_up(name, arguments, options) in REPLACED
        self._replaced_calls += is_wrong
        return getattr(self._reference if is_wrong else super(CheckedKernels, self), name)(*arguments, **options)

    return call


class CheckedKernels(TritonKernels):
    """`TritonKernels` that try each variant of a kernel before its first use, and fall back to the reference."""

    lookup, linear, grouped_matmul = map(_checked, ("lookup", "linear", "grouped_matmul"))
    route, moe_combine, norm, elementwise = map(_checked, ("route", "moe_combine", "norm", "elementwise"))
    steer, rotary_angles, write_kv = map(_checked, ("steer", "rotary_angles", "write_kv"))
    attend, attention_map = map(_checked, ("attend", "attention_map"))
    causal_conv, gated_delta_net = map(_checked, ("causal_conv", "gated_delta_net"))
    guide_logits, adjust_logits, sample, score = map(_checked, ("guide_logits", "adjust_logits", "sample", "score"))

    def __init__(self, device: torch.device, threads: int, allow_low_precision: bool, invariant: bool = True) -> None:
        super().__init__(device, threads, allow_low_precision, invariant)
        self._unchecked = TritonKernels(device, threads, allow_low_precision, invariant)
        self._reference = DeviceReference(threads, device)
        self._verdicts: dict[Any, str] = {}
        self._replaced_calls = 0

    def adjust_and_sample(self, logits: Buffer, edits: Sequence[LogitEdit], draws: list[Draw]) -> list[int]:
        verdicts = self._look_up("adjust_logits", (logits, [*edits]), {}), self._look_up("sample", (logits, draws), {})
        kernels = self._unchecked if REPLACED.isdisjoint(verdicts) else self._reference
        return kernels.adjust_and_sample(logits, edits, draws)

    def compile(self, forward: Forward, width: int, padding: Mapping[str, int], max_rows: int) -> Forward:
        """The first pass runs with no graph, and so do the rest if it needed the reference, which cannot be in one."""
        chosen: list[Forward] = []
        replay = super().compile(forward, width, padding, max_rows)

        def run(batch: Batch) -> list[Buffer]:
            if chosen:
                return chosen[0](batch)
            before, results = self._replaced_calls, forward(batch)
            chosen.append(replay if self._replaced_calls == before else forward)
            return results

        return run

    def _look_up(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
        key = name, _describe(arguments), _describe(tuple(options.items()))
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._verdicts[key] = self._verdict(key, arguments, options)
        return verdict

    def _verdict(self, key: tuple[Any, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
        """Runs the trial, unless Triton's cache has its verdict from an earlier run. Warns of a bad one."""
        name, subject = key[0], repr((_versions(self.device), self._exact, self._invariant, key))
        cache = get_cache_manager(hashlib.sha256(subject.encode()).hexdigest())
        if (path := cache.get_file("verdict")) is not None:
            verdict = Path(path).read_text()
        else:
            verdict = self._judge(getattr(Trials(self._reference), name)(*arguments, **options))
            if verdict not in (UNKNOWN, UNBUILT):  # other weights, or a C compiler, may change those
                cache.put(verdict, "verdict", binary=False)
        if verdict in WARNINGS:
            message = "The %s kernel %s. Please report it, with the end of `make test-gpu`. Its arguments are %s."
            logger.warning(message, name, WARNINGS[verdict], key[1:])
        return verdict

    def _judge(self, trial: Trial) -> str:
        """Compares a kernel with the reference at each of the trial's batch sizes, and across them."""
        expected = _tensors(trial.run(self._reference, trial.batches[0]))
        if not all(bool(own.isfinite().all()) and bool(own.any()) for own in expected):
            return UNKNOWN  # weights that are NaN, or all zero, show nothing
        verdict, whole = RIGHT, None
        for count in trial.batches:
            try:
                found = _tensors(trial.run(self._unchecked, count))
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except (triton.TritonError, RuntimeError, CalledProcessError) as error:
                logger.warning("Triton cannot build a kernel for this GPU: %s", error)
                return UNBUILT
            if not all(_is_close(own, other, trial.tolerance) for own, other in zip(found, expected, strict=True)):
                return WRONG
            whole = whole or found
            if self._invariant and not all(
                own.equal(other[-len(own) :]) for own, other in zip(found, whole, strict=True)
            ):
                verdict = VARIES
        return verdict


def _describe(value: Any) -> Any:
    """An argument's part of a verdict's key: what selects a kernel's variant, and never a count of rows."""
    if isinstance(value, Buffer):
        array = value.array
        return str(array.dtype), *(array.shape[1:] if array.dim() > 1 or not array.is_floating_point() else array.shape)
    if isinstance(value, DeviceMatrix):
        return value.outputs, value.inputs, value.kind
    if isinstance(value, list):  # experts, or a step's own data
        return tuple(dict.fromkeys(map(_describe, value))) if value and isinstance(value[0], DeviceMatrix) else None
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    return value if isinstance(value, bool | str | AttentionSpec | DeltaNetSpec) else None


def _tensors(results: Any) -> list[Tensor]:
    parts = results if isinstance(results, tuple) else (results,)
    return [torch.as_tensor(part.array if isinstance(part, Buffer) else part) for part in parts]


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether `found` matches the last rows of `expected`. Integers must be equal."""
    if not expected.is_floating_point():
        return found.equal(expected[-len(found) :].to(found.dtype))
    largest = expected.abs().amax(-1, keepdim=True)
    scale = largest.maximum(largest.mean())  # a row of few values may be near zero by chance, and its rounding is not
    return bool(((found - expected[-len(found) :]).abs() <= tolerance * scale[-len(found) :]).all())


def ptxas_versions() -> str:
    """The versions of Triton's ptxas. From 3.6 on, it bundles a second one for newer GPUs."""
    tools = (getattr(triton.knobs.nvidia, name, None) for name in ("ptxas", "ptxas_blackwell"))
    return " and ".join(tool.version for tool in tools if tool is not None)


@functools.cache
def _versions(device: torch.device) -> tuple[str, ...]:
    """All that a verdict depends on, beside the kernel's arguments."""
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    tools = torch.__version__, triton.__version__, ptxas_versions()
    return torch.cuda.get_device_name(device), *tools, source.hexdigest()
