"""The opaque arrays that models pass from one kernel to the next."""

from typing import Any, NoReturn


class Buffer:
    """An array that a back end owns. Activations are contiguous float32 `[rows, width]`.

    A forward pass is recorded as its kernel calls, so any other arithmetic would be left out of the replay and give
    wrong results. A buffer therefore refuses it.
    """

    __slots__ = ("__weakref__", "array")
    __array_ufunc__ = None  # NumPy then defers to the operators below

    def __init__(self, array: Any) -> None:
        self.array = array
        """A NumPy array or a PyTorch tensor. Only back ends may touch it."""

    @property
    def width(self) -> int:
        return int(self.array.shape[-1])

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def rows(self, start: int, stop: int) -> "Buffer":
        """A view of some rows."""
        return Buffer(self.array[start:stop])

    def __repr__(self) -> str:
        return f"Buffer({list(self.array.shape)})"

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "A Buffer takes no arithmetic or indexing, which a recorded forward pass would leave out: "
            "call a kernel, such as Kernels.elementwise."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __pow__ = __neg__ = __abs__ = __getitem__ = __setitem__ = __array__ = _refuse


class RecordedBuffer(Buffer):
    """A buffer in a pass that is being recorded: it has no values yet, and its row count changes every step."""

    __slots__ = ()

    def rows(self, start: int, stop: int) -> Buffer:
        self._refuse()


def values_of(buffer: Buffer) -> Any:
    """A buffer's array, for a back end that is about to read it outside a kernel."""
    if isinstance(buffer, RecordedBuffer):
        raise TypeError("A recorded forward pass cannot read a Buffer: call a kernel, or set Model.recordable = False.")
    return buffer.array
