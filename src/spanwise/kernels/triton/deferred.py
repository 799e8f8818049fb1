"""A step's inputs stay on the host until they are read, so that a CUDA graph can take them all in one upload."""

from collections.abc import Callable

from torch import Tensor

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array


class Deferred(Buffer):
    """A buffer that is made from int32 values on the host, one for each row, when its array is first asked for."""

    __slots__ = ("_made", "_make", "host")

    def __init__(self, host: Array, make: Callable[[], Tensor]) -> None:
        self.host, self._make = host, make
        self._made: Tensor | None = None

    @property
    def array(self) -> Tensor:
        if self._made is None:
            self._made = self._make()
        return self._made

    @property
    def is_made(self) -> bool:
        """Whether `array` exists. If so, it may have been written to, and `host` no longer says what it holds."""
        return self._made is not None

    def __len__(self) -> int:
        return len(self.host)


class DeferredRows(Deferred):
    """The embeddings of some token ids. `look_up(ids, out)` gives those of ids on the device, in `out` if given."""

    __slots__ = ("look_up",)

    def __init__(
        self, ids: Array, upload: Callable[[Array], Tensor], look_up: Callable[[Tensor, Tensor | None], Tensor]
    ) -> None:
        super().__init__(ids, lambda: look_up(upload(ids), None))
        self.look_up = look_up
