"""How layers get their weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor, Origin
from spanwise.kernels.interface import Kernels
from spanwise.layers.derived import Derived, DerivedBuffer
from spanwise.layers.lora import LoRAContext
from spanwise.layers.shard import Shard
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.utils.narrow_floats import to_float32

T = TypeVar("T")
Follower = TypeVar("Follower", DerivedBuffer, Derived[Any])


class Source(Protocol):
    """A checkpoint's tensors, by name."""

    def __contains__(self, name: str) -> bool: ...

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        """Raises unless there is a tensor of this name and shape."""


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors under one prefix, and how they will be used."""

    kernels: Kernels[Any]
    source: Source
    prefix: str = ""
    bits: int | None = None
    """8 or 4, to round the layers' matrices to integers."""
    shard: Shard | None = None
    use: float = 1
    """The share of a text's positions that go through these weights: less for an expert, and none for a tower."""
    registry: WeightRegistry = field(default_factory=WeightRegistry)
    lora: LoRAContext = field(default_factory=LoRAContext)

    def seen_through(self, source: Source) -> "Weights":
        """For a family that presents its tensors under another's names."""
        return replace(self, source=source, prefix="")

    def for_tower(self) -> "Weights":
        """A vision tower is not split among tensor-parallel ranks."""
        return replace(self, shard=None, use=0)

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str, *shape: int) -> LazyTensor:
        """The tensor of this name under the prefix, not yet read. Raises unless it has this shape."""
        tensor = self.source.find(self.prefix + name, shape)
        origin = tensor.origin or Origin(self.prefix + name, shape)
        self.registry.note(origin, tensor)
        return tensor if tensor.origin else replace(tensor, origin=origin)

    def floats(self, name: str, *shape: int) -> Array:
        """A float32 copy of a small tensor, on the host. Use it within `derived` or `derived_buffer`."""
        return to_float32(self.get(name, *shape).read())

    def buffer(self, name: str, *shape: int) -> Buffer:
        """A small tensor in float32 on the kernels' device. It is rewritten when the tensor is replaced."""
        return self.derived_buffer(lambda: self.floats(name, *shape))

    def derived_buffer(self, compute: Callable[[], Array]) -> Buffer:
        """What `compute` makes of small tensors, on the kernels' device. It is rewritten when they are replaced.

        `compute` is kept, so it must not refer to the layer that keeps the result.
        """
        return self._following(lambda: DerivedBuffer(self.kernels, compute))

    def derived(self, compute: Callable[[], T]) -> Derived[T]:
        """As `derived_buffer`, for a number or a value on the host."""
        return self._following(lambda: Derived(compute))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source

    def holding(self, name: str, *prefixes: str) -> "Weights":
        """The first of these prefixes under which the tensor is found, or else the first. "" is this one."""
        options = [self.under(prefix) if prefix else self for prefix in prefixes]
        return next((option for option in options if option.has(name)), options[0])

    def _following(self, make: Callable[[], Follower]) -> Follower:
        """Makes a derived value, and registers it to be refreshed when a tensor that it read is replaced."""
        names = self.registry.taken = set[str]()
        try:
            made = make()
        finally:
            self.registry.taken = None
        self.registry.follow(names, made.refresh)
        return made
