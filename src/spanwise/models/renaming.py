"""Presents a checkpoint's tensors under another family's names."""

from typing import NamedTuple, cast

from spanwise.kernels.formats.lazy_tensor import Index, LazyTensor, Origin
from spanwise.layers.weights import Weights


class Cut(NamedTuple):
    """Some `rows` of the fused tensor `name`, which has `total` rows in all."""

    name: str
    total: int
    rows: Index


def gate_and_up(name: str, inner: int) -> dict[str, str | Cut]:
    """The names for `renamed` that split the matrix `name` into gate and up projections of `inner` rows each."""
    return {"gate_proj": Cut(name, 2 * inner, slice(inner)), "up_proj": Cut(name, 2 * inner, slice(inner, None))}


def renamed(weights: Weights, names: dict[str, str | Cut]) -> Weights:
    """A view of `weights` under other names. `names` maps substrings of those asked for to the checkpoint's."""
    return weights.seen_through(_Renamed(weights, names))


def transposed(weights: Weights) -> Weights:
    """A view of a checkpoint whose matrices are `[inputs, outputs]`, which gives them as `[outputs, inputs]`."""
    return weights.seen_through(_Transposed(weights, {}))


def unstacked(weights: Weights, count: int, names: dict[str, str | Cut], is_transposed: bool = False) -> Weights:
    """A view that gives each of `count` stacked experts under its number, as in "3.up_proj.weight".

    `names` maps the names under that number to the stacks, which are `[experts, outputs, inputs]` unless
    `is_transposed`.
    """
    return weights.seen_through(_Unstacked(weights, count, names, is_transposed))


class _Renamed:
    def __init__(self, weights: Weights, names: dict[str, str | Cut]) -> None:
        self._weights, self._names = weights, names

    def __contains__(self, name: str) -> bool:
        return self._weights.has(self._stored_as(name)[0])

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        name, cut = self._stored_as(name)
        if cut is None:
            return self._weights.get(name, *shape)
        return self._weights.get(name, cut.total, *shape[1:]).rows(cut.rows)

    def _stored_as(self, name: str) -> tuple[str, Cut | None]:
        stored, cut = name, None
        for asked, own in self._names.items():
            if asked in name:
                if isinstance(own, Cut):
                    cut, own = own, own.name
                stored = stored.replace(asked, own)
        return stored, cut


class _Transposed(_Renamed):
    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        if name.removesuffix("weight") + "qweight" in self:  # GPTQ has transposed it already
            return super().find(name, shape)
        stored = super().find(name, shape[::-1])
        return _transpose(self._weights, stored) if len(shape) == 2 else stored


class _Unstacked:
    def __init__(self, weights: Weights, count: int, names: dict[str, str | Cut], is_transposed: bool) -> None:
        self._weights, self._count, self._names, self._is_transposed = weights, count, names, is_transposed

    def __contains__(self, name: str) -> bool:
        return name.partition(".")[2] in self._names

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        expert, _, asked = name.partition(".")
        if isinstance(stored := self._names[asked], str):
            return self._expert(stored, shape, int(expert))
        return self._expert(stored.name, (stored.total, *shape[1:]), int(expert)).rows(stored.rows)

    def _expert(self, name: str, shape: tuple[int, ...], index: int) -> LazyTensor:
        """Each expert memory-maps the stack anew: a shared mapping would hold its pages until the last is packed."""
        if not (self._is_transposed and len(shape) == 2):
            return self._weights.get(name, self._count, *shape).expert(index)
        return _transpose(self._weights, self._weights.get(name, self._count, *shape[::-1]).expert(index))


def _transpose(weights: Weights, stored: LazyTensor) -> LazyTensor:
    """Transposes a matrix, and notes that in the registry, so that it can be read again in the same way."""
    weights.registry.transposed.add(cast(Origin, stored.origin).name)
    return stored.transposed()
