"""Reads and writes a layer's pages of keys and values, laid out as csrc/kv_cache.h describes."""

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.cache.specs import PAGE


class Pages:
    """One layer's paged KV cache, as tensors.

    In int8, each key and value has a scale, and keys are rotated first so that no one dimension sets it.
    """

    def __init__(self, memory: Tensor, num_kv_heads: int, head_dim: int, transposes_keys: bool = True) -> None:
        """With `transposes_keys`, a page's keys are `[head_dim, PAGE]`. Otherwise they lie as values do."""
        self._dim, self._padded = head_dim, head_dim + -head_dim % PAGE
        keys, values = memory[:, :num_kv_heads, :, : PAGE * self._padded].unbind(2)
        by_slot = keys.unflatten(2, (-1, PAGE)).mT if transposes_keys else keys.unflatten(2, (PAGE, -1))
        self._keys = by_slot.transpose(1, 2)
        self._values = values.unflatten(2, (PAGE, -1)).transpose(1, 2)
        """Like the keys, `[pages, PAGE, heads, padded head_dim]`."""
        self._scales: Tensor | None = None
        if memory.dtype == torch.int8:
            self._scales = memory[:, :num_kv_heads, :, PAGE * self._padded :].view(torch.float32).permute(2, 0, 3, 1)

    def write(self, slots: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> None:
        """`slots` are each row's page and its place in that. The others are `[rows, heads, head_dim]`."""
        keys, values = (functional.pad(part, (0, self._padded - self._dim)) for part in (keys, values))
        if self._scales is None:
            limit = torch.finfo(self._keys.dtype).max
            for cache, new in ((self._keys, keys), (self._values, values)):
                cache[slots] = new.clamp(-limit, limit).to(cache.dtype)
            return
        for cache, scales, new in zip((self._keys, self._values), self._scales, (_hadamard(keys), values), strict=True):
            scales[slots] = scale = new.abs().amax(2) / 127
            cache[slots] = (new / scale[..., None]).nan_to_num(0, 0, 0).round().to(torch.int8)

    def read(self, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """A sequence's keys and values, as float32 `[heads, length, head_dim]`."""
        keys, values = self._keys[pages].float(), self._values[pages].float()
        if self._scales is not None:
            key_scales, value_scales = self._scales[:, pages, :, :, None]
            keys, values = _hadamard(keys * key_scales) / (self._padded & -self._padded), values * value_scales
        keys, values = (part.flatten(0, 1)[:length, :, : self._dim].transpose(0, 1) for part in (keys, values))
        return keys, values


def _hadamard(x: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of runs of the largest power of two that divides the last axis, unnormalised."""
    width, step = x.shape[-1], 1
    while width % (2 * step) == 0:
        first, second = x.unflatten(-1, (-1, 2, step)).unbind(-2)
        x, step = torch.stack([first + second, first - second], -2).flatten(-3), 2 * step
    return x
