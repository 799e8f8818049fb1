"""Presents a GGUF file's tensors under the names, and in the layout, that Transformers gives them."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.gguf.container import GgufFile
from spanwise.loading.gguf.layout import Layout, Names, Restore
from spanwise.loading.gguf.settings import Heads, Settings
from spanwise.loading.gguf.tensors import Shape, Tensors, computed, joined

QKV = ("attn_q", "attn_k", "attn_v")
GATE_AND_UP = ("ffn_gate_exps", "ffn_up_exps")


class _Place(NamedTuple):
    """Where the file has one of Transformers' tensors."""

    tensors: Tensors
    own: str | Restore
    """The file's name for it under the prefix of `tensors`, or the function that restores it."""
    layer: int | None = None


class GgufCheckpoint:
    """A `Source` over a GGUF file. Quantised blocks stay as they are, and adapters find Transformers' layout."""

    def __init__(self, file: GgufFile, layout: Layout, settings: Settings) -> None:
        self._layout = layout
        self._heads = [settings.heads] * settings.layers if layout.heads is None else layout.heads
        self._tensors = Tensors(file, settings.experts, found=settings.read_tensors)
        self._in_layer = re.compile(rf"{re.escape(layout.layers)}\.(\d+)\.(?:(.*experts\.)(\d+)\.)?(.+)")

    def __contains__(self, name: str) -> bool:
        return (place := self._place(name)) is not None and (callable(place.own) or place.tensors.has(place.own))

    def has_place_for(self, name: str) -> bool:
        """Whether its layout knows this name, even if the file lacks the tensor."""
        return self._place(name) is not None

    def find(self, name: str, shape: Shape) -> LazyTensor:
        if (place := self._place(name)) is None:
            message = f"{self._tensors.file.path} has no tensor that stands for {name}: check hf_overrides."
            raise CheckpointError(message)
        tensors, own, layer = place
        if callable(own):
            return own(tensors, shape)
        module, _, suffix = own.rpartition(".")
        if layer is not None and self._layout.transposed and len(shape) == 2:
            return LazyTensor.of_transpose(tensors.get(own, *shape[::-1]))
        if module in GATE_AND_UP and tensors.has(fused := f"ffn_gate_up_exps.{suffix}"):
            return tensors.part(fused, [shape[0]] * 2, GATE_AND_UP.index(module), *shape[1:])
        if layer is not None and layer < len(self._heads) and suffix in ("weight", "bias"):
            if module in QKV:
                return self._projection(tensors, self._heads[layer], QKV.index(module), suffix, shape)
            if module == "attn_qkv" and (self._layout.grouped_qkv or not tensors.has(own)):
                return self._fused(tensors, self._heads[layer], suffix, shape)
        tensor, offset = tensors.get(own, *shape), self._layout.norm_offset
        return computed(shape, lambda values: values - offset, tensor) if offset and module.endswith("norm") else tensor

    def unread(self) -> list[str]:
        """The file's names of the tensors that nothing has asked for, and that should have been."""
        names = (name for name in self._tensors.file.tensors if not name.startswith(self._layout.unused))
        return [name for name in names if name not in self._tensors.found]

    def _place(self, name: str) -> _Place | None:
        if not (match := self._in_layer.fullmatch(name)):
            return _Place(self._tensors, own) if (own := _own_name(self._layout.outer, name)) else None
        layer, experts, expert, rest = match.groups("")
        prefix = f"{self._layout.stored_layers}.{layer}."
        tensors = replace(self._tensors, prefix=prefix, expert=int(expert) if expert else None)
        return _Place(tensors, own, int(layer)) if (own := _own_name(self._layout.inner, experts + rest)) else None

    def _projection(self, tensors: Tensors, heads: Heads, part: int, suffix: str, shape: Shape) -> LazyTensor:
        """Queries, keys or values, which the file may have fused."""
        name, fused = f"{QKV[part]}.{suffix}", f"attn_qkv.{suffix}"
        tensors.check_rows(name, shape[0], heads.rows[part])
        tensor = tensors.part(fused, heads.rows, part, *shape[1:]) if tensors.has(fused) else tensors.get(name, *shape)
        if not self._layout.pairs_adjacent or QKV[part] == "attn_v":
            return tensor
        return tensor.rows(np.arange(shape[0]).reshape(-1, heads.head_dim // 2, 2).swapaxes(1, 2).flatten())

    def _fused(self, tensors: Tensors, heads: Heads, suffix: str, shape: Shape) -> LazyTensor:
        """For a family that fuses queries, keys and values where the file does not, or in another order."""
        tensors.check_rows(f"attn_qkv.{suffix}", shape[0], sum(sizes := heads.rows))
        parts = [self._projection(tensors, heads, at, suffix, (rows, *shape[1:])) for at, rows in enumerate(sizes)]
        if not self._layout.grouped_qkv:
            return joined(parts)
        groups = [own.reshape(heads.num_kv_heads, -1) for own in np.split(np.arange(shape[0]), np.cumsum(sizes[:2]))]
        return joined(parts, np.concatenate(groups, axis=1).flatten())


def _own_name(names: Names, name: str) -> str | Restore | None:
    """Looks a tensor up in `names`, by its whole name or else by its module's."""
    module, _, suffix = name.rpartition(".")
    return f"{own}.{suffix}" if name not in names and isinstance(own := names.get(module), str) else names.get(name)
