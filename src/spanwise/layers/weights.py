"""How layers get their weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from spanwise.kernels.formats.lazy_tensor import LazyTensor, Origin
from spanwise.kernels.interface import Kernels
from spanwise.layers.lora import LoRAContext
from spanwise.layers.shard import Shard


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        """Fails unless there is a tensor of this name and shape."""


class PendingMatrix(NamedTuple):
    size: Callable[[int | None], int]
    """Its bytes, if the model's `bits` were these."""
    is_shard: bool
    pack: Callable[[], object]


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors under one prefix, and how they will be used."""

    kernels: Kernels[Any]
    source: Source
    prefix: str = ""
    bits: int | None = None
    """8 or 4, to round the layers' matrices to integers."""
    lora: LoRAContext = field(default_factory=LoRAContext)
    shard: Shard | None = None
    listed: list[PendingMatrix] = field(default_factory=list)
    """The model's matrices. None is read until it is packed, so the loader can first see whether they fit."""

    def seen_through(self, source: Source) -> "Weights":
        """For a family that presents its tensors under another's names."""
        return replace(self, source=source, prefix="")

    def unsplit(self) -> "Weights":
        """For a part that ranks do not share, such as a vision tower."""
        return replace(self, shard=None)

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str, *shape: int) -> LazyTensor:
        stored = self.source.find(self.prefix + name, shape)
        return stored if stored.origin else replace(stored, origin=Origin(self.prefix + name, shape))

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, widened, on the kernels' device."""
        tensor = self.get(name, *shape).read()
        return tensor.to(self.kernels.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def holding(self, name: str, *places: str) -> "Weights":
        """The first of these prefixes that has the tensor, or else the first. "" is this one."""
        options = [self.under(place) if place else self for place in places]
        return next((option for option in options if option.has(name)), options[0])
