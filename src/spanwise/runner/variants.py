"""Runs the adapters that replace whole tensors inside the layers, each on its own variant of the model."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from spanwise.core.step import Run, Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.layers.context import LayerCache
from spanwise.layers.shard import Shard
from spanwise.loading.loader import LoadedModel
from spanwise.loading.variant import load_variant
from spanwise.lora.adapter import Adapter, LayerChanges
from spanwise.runner.forward_cache import ForwardCache
from spanwise.runner.inputs import BatchInputs


class Variant(NamedTuple):
    """The build of the model that an adapter runs on."""

    loaded: LoadedModel
    rest: LayerChanges
    """The adapter's LoRA updates, without the tensors that `loaded` already has in place."""


class Variants:
    """The variants of a model. Each is built when a step first needs it, and lasts as long as its adapter."""

    def __init__(self, base: LoadedModel, bits: int | None, shard: Shard | None = None) -> None:
        self.base, self._bits, self._shard = base, bits, shard
        self._built: WeakKeyDictionary[LayerChanges, Variant] = WeakKeyDictionary()

    def forget(self) -> None:
        """Drops all that adapters made of the model's weights."""
        self._built.clear()
        self.base.lora.forget()

    def of(self, changes: LayerChanges) -> Variant:
        if not changes.replaced:
            return Variant(self.base, changes)
        if changes not in self._built:
            loaded = load_variant(self.base, changes.replaced, self._bits, self._shard)
            self._built[changes] = Variant(loaded, replace(changes, replaced={}))
        return self._built[changes]


class VariantForwards:
    """As `ForwardCache`, for a batch that `by_variant` made. All variants share the KV cache."""

    def __init__(self, variants: Variants, caches: list[LayerCache], max_rows: int | None) -> None:
        self._variants, self._caches, self._max_rows = variants, caches, max_rows
        self._base = ForwardCache(variants.base, caches, max_rows)
        self._forwards: WeakKeyDictionary[LayerChanges, ForwardCache] = WeakKeyDictionary()
        self._latest: WeakValueDictionary[bytes, ForwardCache] = WeakValueDictionary()

    def __call__(self, embeddings: Buffer, inputs: BatchInputs, taps: tuple[Tap, ...]) -> list[Buffer]:
        if not inputs.adapters or not (changes := inputs.adapters[0]).replaced:
            return self._base(embeddings, inputs, taps)
        loaded, rest = self._variants.of(changes)
        if changes not in self._forwards or self._forwards[changes].loaded is not loaded:
            self._forwards[changes] = ForwardCache(loaded, self._caches, self._max_rows)
        forward = self._latest[changes.digest] = self._forwards[changes]
        return forward(embeddings, inputs._replace(adapters=(rest,) * len(inputs.adapters)), taps)

    def attention(self, variant: bytes | None, layer: int, rows: range, length: int) -> Array:
        """As `ForwardCache.attention`, for the last pass of what `variant_of` named."""
        return (self._base if variant is None else self._latest[variant]).attention(layer, rows, length)


def variant_of(adapter: Adapter | None) -> bytes | None:
    """What names the variant that an adapter runs on, or None for the model itself."""
    changes = adapter and adapter.layers
    return changes.digest if changes and changes.replaced else None


def by_variant(runs: tuple[Run, ...]) -> list[tuple[Run, ...]]:
    """The runs of each forward pass. Those of equal adapters stay in order in one, as they may share a new prefix."""
    if not any(run.adapter for run in runs):
        return [runs]
    passes = defaultdict(list)
    for run in runs:
        passes[variant_of(run.adapter)].append(run)
    return [tuple(own) for own in passes.values()]
