"""Builds a loaded model again, with some of its tensors replaced by an adapter's."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.shard import Shard
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.layers.weights import Source, Weights
from spanwise.loading.gguf.locating import absolute_name
from spanwise.loading.loader import LoadedModel, reopen_checkpoint
from spanwise.options import EngineArgs


class _Overlay:
    def __init__(self, source: Source, tensors: Mapping[str, Array]) -> None:
        self._source, self._tensors = source, tensors

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        return LazyTensor.of(self._tensors[name]) if name in self._tensors else self._source.find(name, shape)


def checkpoint_opener(args: EngineArgs, loaded: LoadedModel) -> Callable[[], Source]:
    """For `WeightRegistry.reopen`. The checkpoint stays closed until an adapter needs its values."""
    args = replace(args, model=absolute_name(args.model))
    return functools.cache(functools.partial(reopen_checkpoint, args, loaded.config))


def load_variant(base: LoadedModel, tensors: Mapping[str, Array], bits: int | None, shard: Shard | None) -> LoadedModel:
    """The variant has the base's very matrices, but for those that `tensors` change."""
    source, registry = _Overlay(base.registry.reopen(), tensors), WeightRegistry()
    registry.reopen = lambda: source
    weights = Weights(base.kernels, source, bits=bits, shard=shard, registry=registry)
    model, modules = type(base.model)(base.config, weights), {name.rpartition(".")[0] for name in tensors}
    for own, twin in zip(registry.matrices, base.registry.matrices, strict=True):
        if twin.is_packed and any(origin.name.rpartition(".")[0] in modules for origin in own.origins):
            own.pack()
        else:
            own.share(twin)
    registry.finish_packing()
    return replace(base, model=model, registry=registry, lora=weights.lora)
