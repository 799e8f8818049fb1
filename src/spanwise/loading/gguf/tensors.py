"""A GGUF file's tensors under the file's names, and ways to join them that keep their quantised blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.formats.blocks import BlockType
from spanwise.kernels.formats.lazy_tensor import Index, LazyTensor
from spanwise.loading.gguf.container import GgufFile
from spanwise.utils.narrow_floats import to_float32

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensors:
    """The file's tensors under one prefix, such as `blk.3.`."""

    file: GgufFile
    experts: int = 0
    """The number of experts in a stack."""
    prefix: str = ""
    expert: int | None = None
    """If it is set, each tensor is a stack, and `get` gives this expert's part."""
    found: set[str] = field(default_factory=set)
    """The whole names that have been asked for."""

    def has(self, name: str) -> bool:
        return self.prefix + name in self.file.tensors

    def get(self, name: str, *shape: int) -> LazyTensor:
        name, path = self.prefix + name, self.file.path
        if (stored := self.file.tensors.get(name)) is None:
            raise CheckpointError(f"{path} lacks the tensor {name}: download or convert it again.")
        whole = shape if self.expert is None else (self.experts, *shape)
        # Writers drop dimensions of one.
        if [size for size in stored.shape if size != 1] != [size for size in whole if size != 1]:
            raise CheckpointError(
                f"{name} in {path} has the shape {list(stored.shape)}, and its settings imply {list(whole)}: "
                "download or convert it again, or check hf_overrides."
            )
        if isinstance(stored.type, BlockType) and (len(shape) != 2 or stored.shape[-1] != shape[-1]):
            raise CheckpointError(
                f"{name} in {path} is {stored.type.name}: use a file in which it is F32, F16 or BF16."
            )
        if self.expert is not None and self.expert >= self.experts:
            raise CheckpointError(f"{path} has only {self.experts} experts: check hf_overrides.")
        self.found.add(name)
        return stored.lazy(shape, self.expert or 0)

    def part(self, name: str, sizes: list[int], index: int, *columns: int) -> LazyTensor:
        """Part `index` of a fused tensor, whose parts have `sizes` rows."""
        return self.get(name, sum(sizes), *columns).rows(slice(sum(sizes[:index]), sum(sizes[: index + 1])))

    def check_rows(self, name: str, asked: int, rows: int) -> None:
        if asked != rows:
            raise CheckpointError(
                f"{self.prefix}{name} in {self.file.path} has heads for {rows} rows, not {asked}: check hf_overrides."
            )


def computed(shape: Shape, compute: Callable[..., Array], *sources: LazyTensor) -> LazyTensor:
    """A function of small tensors' values, in float32."""
    return LazyTensor(shape, FLOAT32, lambda: compute(*(to_float32(own.read()) for own in sources)).reshape(shape))


def joined(parts: list[LazyTensor], order: Array | None = None) -> LazyTensor:
    """The rows of several tensors, whose types may differ. A cut that lies within one of them keeps its type.

    `order` says where each row lies in the parts, taken one after another.
    """
    rows = np.arange(sum(part.shape[0] for part in parts)) if order is None else order
    whole = computed((len(rows), *parts[0].shape[1:]), lambda *values: np.concatenate(values)[rows], *parts)
    return _Joined(whole.shape, whole.dtype, whole.read, parts=parts, order=rows)


@dataclass(frozen=True, kw_only=True)
class _Joined(LazyTensor):
    parts: list[LazyTensor]
    order: Array

    def rows(self, index: Index) -> LazyTensor:
        widened, picked = super().rows(index), self.order[index]
        for part in self.parts:
            if picked.min() >= 0 and picked.max() < part.shape[0]:
                return replace(part.rows(picked), origin=widened.origin)
            picked = picked - part.shape[0]
        return widened
