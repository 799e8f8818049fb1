"""Paged attention, as a function that Transformers' models call.

A step's rows are given to the model as so many sequences of one position. So nothing but this
function can carry information from one row to another, let alone from one request to another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from spanwise.cache.specs import KeysAndValues
from spanwise.config import ModelShape
from spanwise.kernels.interface import NO_TERMS, AttentionSpec, Kernels
from spanwise.layers.attention import attend
from spanwise.layers.context import ForwardContext, Queries
from spanwise.models.fallback.architecture import UnfitError

NAME = "spanwise"
ARGUMENT_MEANINGS = {"s_aux": "sinks", "alibi": "ALiBi", "position_bias": "a position bias"}


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask's tensor, so a model that edits its mask fails instead of being run wrongly."""

    allows: Callable[..., Tensor]
    window: int

    def check(self, positions: int, device: torch.device) -> None:
        """Checks that the mask is a causal window, also at positions far beyond those of the trial prompt."""
        zero = torch.tensor(0, device=device)
        for row in {min(row, positions - 1) for row in (0, 1, self.window, self.window + 1, positions)}:
            columns = torch.arange(row + 2, device=device)
            expected = (columns <= row) & (columns > row - (self.window or positions))
            if (self.allows(zero, zero, zero + row, columns) != expected).any():
                raise UnfitError("its attention mask is bidirectional, chunked or otherwise not a causal window")

    def __getattr__(self, name: str) -> Any:
        raise UnfitError("it computes with its attention mask, as sparse and biased attention do")


@dataclass
class Paging:
    """The state of one forward pass, which `_attend` finds through a context variable."""

    kernels: Kernels[Any]
    shape: ModelShape
    context: ForwardContext
    checks: bool
    """Whether each attention call is validated, as in the trial at load."""
    windows: list[int] = field(default_factory=list)
    """The sliding window of each layer that has attended so far, or 0."""
    num_heads: int = 0
    """The most query heads that any of them had."""

    @property
    def stored(self) -> KeysAndValues:
        """The heads that the cache has room for in each layer."""
        return cast(KeysAndValues, self.shape.layer_specs[0])

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _paging.set(self)
        try:
            yield
        finally:
            _paging.reset(token)
        if len(self.windows) < self.shape.num_layers:
            raise UnfitError("some of its layers do not attend through Transformers' attention interface")

    def check(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, options: dict[str, Any]) -> None:
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in ("position_ids", "cache_position"):
                raise UnfitError(f"its attention takes {ARGUMENT_MEANINGS.get(name, name)}")
        if not isinstance(mask, Mask):
            raise UnfitError("its attention is not causal, or it makes its own mask")
        mask.check(self.shape.max_positions, queries.device)
        if len(self.windows) == self.shape.num_layers:
            raise UnfitError("it attends more than once in a layer")
        if any(part.shape[::2] != (len(self.context.embeddings), 1) for part in (queries, keys, values)):
            raise UnfitError("it attends to more than its own positions")
        if keys.shape[1] > self.stored.num_kv_heads or max(keys.shape[3], values.shape[3]) > self.stored.head_dim:
            raise UnfitError("its keys and values are larger than its config says")


_paging: ContextVar[Paging] = ContextVar("paging")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """`query`, `key` and `value` are `[rows, heads, 1, dim]`. Heads narrower than the cache's are padded with zeros."""
    paging = _paging.get()
    if paging.checks:
        paging.check(query, key, value, attention_mask, options)
    dim, scale = paging.stored.head_dim, options.get("scaling") or query.shape[3] ** -0.5
    heads = AttentionSpec(query.shape[1], key.shape[1], dim, scale, attention_mask.window, options.get("softcap") or 0)
    parts = [
        part if part.shape[3] == dim else functional.pad(part, (0, dim - part.shape[3])) for part in (query, key, value)
    ]
    kernels, kv = paging.kernels, paging.context.kv(len(paging.windows))
    paging.windows.append(heads.window)
    paging.num_heads = max(paging.num_heads, heads.num_heads)
    qkv = kernels.upload(torch.cat(parts, 1).flatten(1).float())
    kernels.write_kv(qkv, None, heads, kv)
    mixed = kernels.as_tensor(attend(kernels, Queries(qkv, None, heads, None, NO_TERMS), kv))
    return mixed.view(len(qkv), 1, heads.num_heads, dim)[..., : value.shape[3]].contiguous(), None


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size or 0)


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _mask)
