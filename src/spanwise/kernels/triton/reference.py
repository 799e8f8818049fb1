"""The reference kernels, on matrices and KV pages as the Triton kernels lay them out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.formats.prequantised import float_codes
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.kernels.torch_backend import to_device
from spanwise.kernels.triton.packing import DeviceMatrix


class DeviceReference(ReferenceKernels):
    transposes_keys = False

    def lookup(self, matrix: Any, ids: list[int], scale: float = 1) -> Buffer:
        return Buffer(_Decoded(matrix).floats(ids) * scale)

    def linear(self, x: Buffer, matrix: Any, *terms: Buffer | None, **named: Buffer | None) -> Buffer:
        decoded: Any = _Decoded(matrix)
        return super().linear(x, decoded, *terms, **named)


@dataclass(frozen=True)
class _Decoded:
    """Reads a `DeviceMatrix` as a `DenseMatrix` is read."""

    matrix: DeviceMatrix

    def __getattr__(self, name: str) -> Any:
        return getattr(self.matrix, name)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.outputs, self.matrix.inputs

    @property
    def bias(self) -> Tensor | None:
        return None if self.matrix.bias is None else self.matrix.bias[self._stored_rows(slice(None))]

    def floats(self, rows: slice | list[int]) -> Tensor:
        matrix, stored, coding = self.matrix, self._stored_rows(rows), self.matrix.coding
        if matrix.scales is None:
            return matrix.values[stored, : matrix.inputs].float()
        codes = matrix.values[:, stored].view(torch.uint8).transpose(0, 1)
        if coding.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 2)
        codes = codes.reshape(len(stored), -1)
        scales, offsets = (
            0 if part is None else part[:, stored].T.float().repeat_interleave(GROUP // coding.runs, 1)
            for part in (matrix.scales, matrix.offsets)
        )
        if coding.is_float:
            weights = to_device(float_codes(coding.bits), codes.device)[codes.long()] * scales
        elif coding.has_minimums:
            weights = (codes.float() - coding.centre) * scales - offsets
        else:
            weights = (codes.float() - coding.centre - offsets) * scales
        if matrix.order is None:
            return weights[:, : matrix.inputs]
        return weights[:, matrix.order.argsort()[-matrix.inputs :]]

    def _stored_rows(self, rows: slice | list[int]) -> Tensor:
        stored = torch.arange(self.matrix.outputs, device=self.matrix.values.device)
        return (stored.view(-1, 2).T.flatten() if self.matrix.gated else stored)[rows]
