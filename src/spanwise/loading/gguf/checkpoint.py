"""Presents a GGUF file's tensors under the names, and in the layout, that Transformers gives them."""

import re
from dataclasses import dataclass, replace

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.formats.blocks import BlockType
from spanwise.kernels.formats.lazy_tensor import Index, LazyTensor
from spanwise.loading.gguf.architectures import Heads
from spanwise.loading.gguf.container import GgufFile, StoredTensor
from spanwise.loading.gguf.layouts import QKV, Layout
from spanwise.utils.narrow_floats import to_float32


@dataclass(frozen=True)
class _Name:
    """A tensor's name in the file."""

    layer: str
    module: str
    suffix: str
    expert: int | None = None

    def __str__(self) -> str:
        return f"{self.layer}{self.module}.{self.suffix}"

    def beside(self, module: str) -> "_Name":
        return replace(self, module=module)


class GgufCheckpoint:
    """Whole rows are all that moves, so blocks stay as they are. Adapters find the layout that they were made for."""

    def __init__(self, file: GgufFile, layout: Layout, heads: Heads, experts: int) -> None:
        self._path, self._tensors = file.path, file.tensors
        self._layout, self._heads, self._experts = layout, heads, experts
        self._in_layer = re.compile(rf"{re.escape(layout.layers)}\.(\d+)\.(?:mlp\.experts\.(\d+)\.)?(.+)")
        self.found: set[str] = set()
        """The file's names of the tensors that have been asked for."""

    def __contains__(self, name: str) -> bool:
        return (own := self._own_name(name)) is not None and str(own) in self._tensors

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        if (own := self._own_name(name)) is None:
            raise CheckpointError(f"{self._path} has no tensor that stands for {name}: check hf_overrides.")
        if self._layout.transposed and own.layer and len(shape) == 2:
            stored = self._whole(own, shape[::-1])
            return _Transposed(shape, stored.dtype, lambda: stored.read().T, stored=stored)
        if own.expert is not None:
            return self._expert(own, own.expert, shape)
        if own.module in QKV:
            return self._projection(own, shape)
        if own.module == "attn_qkv" and (self._layout.grouped_qkv or str(own) not in self._tensors):
            return self._fused(own, shape)
        tensor, offset = self._whole(own, shape), self._layout.norm_offset
        if offset and own.module.endswith("norm"):
            return LazyTensor(shape, FLOAT32, lambda: to_float32(tensor.read()) - offset)
        return tensor

    def _own_name(self, name: str) -> _Name | None:
        module, _, suffix = name.rpartition(".")
        if match := self._in_layer.fullmatch(module):
            own = self._layout.inner.get(match[3] if match[2] is None else f"mlp.experts.{match[3]}")
            return _Name(f"blk.{match[1]}.", own, suffix, int(match[2]) if match[2] else None) if own else None
        return _Name("", self._layout.outer[module], suffix) if module in self._layout.outer else None

    def _stored(self, name: _Name, shape: tuple[int, ...]) -> StoredTensor:
        if (stored := self._tensors.get(str(name))) is None:
            raise CheckpointError(f"{self._path} lacks the tensor {name}: download or convert it again.")
        # Writers drop dimensions of one.
        if [size for size in stored.shape if size != 1] != [size for size in shape if size != 1]:
            raise CheckpointError(
                f"{name} in {self._path} has the shape {list(stored.shape)}, and its settings imply {list(shape)}: "
                "download or convert it again, or check hf_overrides."
            )
        is_matrix = len(shape) == 2 + (name.expert is not None) and stored.shape[-1] == shape[-1]
        if isinstance(stored.type, BlockType) and not is_matrix:
            message = f"{name} in {self._path} is {stored.type.name}: use a file in which it is F32, F16 or BF16."
            raise CheckpointError(message)
        self.found.add(str(name))
        return stored

    def _whole(self, name: _Name, shape: tuple[int, ...]) -> LazyTensor:
        return self._stored(name, shape).lazy(shape)

    def _expert(self, name: _Name, expert: int, shape: tuple[int, ...]) -> LazyTensor:
        """A layer's experts are stacked, and their gate and up projections may be fused too."""
        fused, (rows, columns) = name.beside("ffn_gate_up_exps"), shape
        if name.module == "ffn_down_exps" or str(fused) not in self._tensors:
            stored, first = self._stored(name, (self._experts, rows, columns)), expert * rows
        else:
            stored = self._stored(fused, (self._experts, 2 * rows, columns))
            first = (2 * expert + (name.module == "ffn_up_exps")) * rows
        if expert >= self._experts:
            raise CheckpointError(f"{self._path} has only {self._experts} experts: check hf_overrides.")
        return stored.lazy(shape, first)

    @property
    def _qkv_rows(self) -> list[int]:
        return [count * self._heads.dim for count in (self._heads.queries, self._heads.keys, self._heads.keys)]

    def _check_rows(self, name: _Name, asked: int, rows: int) -> None:
        if asked != rows:
            raise CheckpointError(f"{name} in {self._path} has heads for {rows} rows, not {asked}: check hf_overrides.")

    def _projection(self, name: _Name, shape: tuple[int, ...]) -> LazyTensor:
        """Queries, keys or values, which the file may have fused."""
        sizes, part, fused = self._qkv_rows, QKV.index(name.module), name.beside("attn_qkv")
        self._check_rows(name, shape[0], sizes[part])
        if str(fused) not in self._tensors:
            tensor = self._whole(name, shape)
        else:
            whole = self._whole(fused, (sum(sizes), *shape[1:]))
            tensor = whole.rows(slice(sum(sizes[:part]), sum(sizes[: part + 1])))
        if not self._layout.pairs_adjacent or name.module == "attn_v":
            return tensor
        return tensor.rows(np.arange(shape[0]).reshape(-1, self._heads.dim // 2, 2).swapaxes(1, 2).flatten())

    def _fused(self, name: _Name, shape: tuple[int, ...]) -> LazyTensor:
        """For a family that fuses queries, keys and values where the file does not, or in another order."""
        self._check_rows(name, shape[0], sum(sizes := self._qkv_rows))
        parts = [self._projection(name.beside(own), (rows, *shape[1:])) for own, rows in zip(QKV, sizes, strict=True)]
        order = np.arange(shape[0])
        if self._layout.grouped_qkv:
            groups = [own.reshape(self._heads.keys, -1) for own in np.split(order, np.cumsum(sizes[:2]))]
            order = np.concatenate(groups, axis=1).flatten()

        def read() -> Array:
            values: Array = np.concatenate([to_float32(part.read()) for part in parts])[order]
            return values

        return _Joined(shape, FLOAT32, read, parts=parts, order=order)


@dataclass(frozen=True, kw_only=True)
class _Joined(LazyTensor):
    """The rows of several tensors, whose types may differ. A cut that lies within one of them keeps its type."""

    parts: list[LazyTensor]
    order: Array
    """Where each row lies in the parts, taken one after another."""

    def rows(self, index: Index) -> LazyTensor:
        widened, picked = super().rows(index), self.order[index]
        for part in self.parts:
            if picked.min() >= 0 and picked.max() < part.shape[0]:
                return replace(part.rows(picked), origin=widened.origin)
            picked = picked - part.shape[0]
        return widened


@dataclass(frozen=True, kw_only=True)
class _Transposed(LazyTensor):
    """A matrix that the family will turn back to the way that it is stored, where it keeps its type."""

    stored: LazyTensor

    def transposed(self) -> LazyTensor:
        return replace(self.stored, origin=super().transposed().origin)
