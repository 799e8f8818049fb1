"""How layers get their weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from spanwise.kernels.interface import Kernels, Stored


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors under one prefix, and the kernels that will use them."""

    kernels: Kernels[Any]
    find: Callable[[str, tuple[int, ...]], Stored]
    """Gives the tensor of a name, and fails unless it has the shape."""
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str, *shape: int) -> Stored:
        return self.find(self.prefix + name, shape)
