"""Builds a loaded model again, with some of its tensors replaced by an adapter's."""

from collections.abc import Mapping
from dataclasses import replace

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.shard import Shard
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.layers.weights import Source, Weights
from spanwise.loading.loader import LoadedModel


class _Overlay:
    def __init__(self, source: Source, tensors: Mapping[str, Array]) -> None:
        self._source, self._tensors = source, tensors

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        return LazyTensor.of(self._tensors[name]) if name in self._tensors else self._source.find(name, shape)


def load_variant(base: LoadedModel, tensors: Mapping[str, Array], bits: int | None, shard: Shard | None) -> LoadedModel:
    """The variant shares the base's packed matrices, except those that `tensors` change."""
    source, registry = _Overlay(base.source, tensors), WeightRegistry()
    registry.source = source
    weights = Weights(base.kernels, source, bits=bits, shard=shard, registry=registry)
    model, modules = type(base.model)(base.config, weights), {name.rpartition(".")[0] for name in tensors}
    for own, original in zip(registry.matrices, base.registry.matrices, strict=True):
        if original.is_packed and any(origin.name.rpartition(".")[0] in modules for origin in own.origins):
            own.pack()
        else:
            own.share(original)
    registry.finish_packing()
    return replace(base, model=model, registry=registry, lora=weights.lora)
