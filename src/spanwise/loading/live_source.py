"""A loaded model's tensors as they now are."""

import threading
from collections.abc import Callable

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weights import Source


class LiveSource:
    """Gives the tensors that `load_weights` has replaced, or else the checkpoint's, which it opens only on demand."""

    def __init__(self, checkpoint: Source, reopen: Callable[[], Source]) -> None:
        self.replaced: dict[str, Array] = {}
        """Whole tensors, by the checkpoint's names and laid out as its own."""
        self._checkpoint: Source | None = checkpoint
        self._reopen, self._lock = reopen, threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self.replaced or name in self.open()

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        return self.open().find(name, shape) if (own := self.replaced.get(name)) is None else LazyTensor.of(own)

    def open(self) -> Source:
        with self._lock:
            if self._checkpoint is None:
                self._checkpoint = self._reopen()
            return self._checkpoint

    def close(self) -> None:
        self._checkpoint = None
