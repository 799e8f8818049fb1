"""How layers get their weights."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from spanwise.kernels.interface import Kernels, Stored


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        """Fails unless there is a tensor of this name and shape."""


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors under one prefix, and the kernels that will use them."""

    kernels: Kernels[Any]
    source: Source
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str, *shape: int) -> Stored:
        return self.source.find(self.prefix + name, shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, widened."""
        return self.get(name, *shape).read().to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def holding(self, name: str, *places: str) -> "Weights":
        """The first of these prefixes that has the tensor, or else the first. "" is this one."""
        options = [self.under(place) if place else self for place in places]
        return next((option for option in options if option.has(name)), options[0])
