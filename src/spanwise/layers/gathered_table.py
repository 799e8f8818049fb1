"""A table that is too large to pack, and whose rows are read from the checkpoint as they are needed."""

from dataclasses import replace
from functools import cached_property

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.utils.narrow_floats import to_float32


class GatheredTable:
    """An embedding table that is mapped at its first use, as it is stored. Until then it takes no memory."""

    def __init__(self, tensor: LazyTensor) -> None:
        self._tensor = tensor

    def rows(self, ids: Array, columns: int | None = None) -> Array:
        """float32 `[len(ids), width]`, or only their first `columns`."""
        if blocks := self._tensor.blocks:
            return replace(blocks, read=lambda: self._stored[ids]).floats()[:, :columns]
        return to_float32(self._stored[ids, :columns])

    @cached_property
    def _stored(self) -> Array:
        return (self._tensor.blocks or self._tensor).read()
