"""Takes a large image through a tower some rows at a time, so that no step is long and no activation is large."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import Kernels, PagedKV
from spanwise.layers.attention import Attention
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm

CPU_WORK, GPU_WORK = 1 << 34, 1 << 41  # multiply-adds in a strip
MIN_ROWS, MAX_ROWS = 64, 8192

Strip = tuple[int, int]
"""The first row of a strip, and one past its last."""


def strips(count: int, work_per_row: int, kernels: Kernels[Any]) -> list[Strip]:
    """Cuts `count` rows, of `work_per_row` multiply-adds each, into strips. No result depends on the cuts."""
    size = min(max((GPU_WORK if kernels.on_gpu else CPU_WORK) // work_per_row, MIN_ROWS), MAX_ROWS)
    return [(start, min(start + size, count)) for start in range(0, count, size)]


class StripLayer(ABC):
    """A tower's layer. It stores the keys and values of every strip before any attends."""

    def __init__(self, kernels: Kernels[Any], width: int, mlp_size: int) -> None:
        """`mlp_size` counts its MLP's weights."""
        self._kernels, self._width, self._mlp_size = kernels, width, mlp_size

    @abstractmethod
    def write(self, x: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        """Stores a strip's keys and values, and gives its queries."""

    @abstractmethod
    def finish(self, x: Buffer, queries: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        """A strip's output: its attention over the whole image, and then the MLP."""

    def __call__(self, x: Buffer, angles: Buffer | None, kv: PagedKV, queries: Buffer) -> Generator[None, None, None]:
        """Updates `x` in place. `queries` is scratch memory for those of all the rows."""
        kernels, width = self._kernels, self._width
        for strip in strips(len(x), 3 * width**2, kernels):
            kernels.copy(self.write(x.rows(*strip), *_of_strip(angles, kv, strip)), queries.rows(*strip))
            yield
        for strip in strips(len(x), width * (2 * len(x) + width) + self._mlp_size, kernels):
            rows = x.rows(*strip)
            kernels.copy(self.finish(rows, queries.rows(*strip), *_of_strip(angles, kv, strip)), rows)
            yield


class StripAttention(Attention):
    """Attention in the two halves that a `StripLayer` needs."""

    def write(self, x: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        qkv, spec = self._qkv(x), self._spec
        self._kernels.write_kv(qkv, angles, spec, kv, self._norms)
        return self._kernels.take_columns(qkv, 0, spec.num_heads * spec.head_dim)

    def attend(self, queries: Buffer, angles: Buffer | None, kv: PagedKV, residual: Buffer) -> Buffer:
        return self._out(self._kernels.attend(queries, angles, self._spec, kv, self._norms), residual)


class VitLayer(StripLayer):
    """A pre-norm vision transformer layer. A subclass makes the parts."""

    attention_norm: LayerNorm
    attention: StripAttention
    mlp_norm: LayerNorm
    mlp: Mlp

    def write(self, x: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        return self.attention.write(self.attention_norm(x), angles, kv)

    def finish(self, x: Buffer, queries: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        x = self.attention.attend(queries, angles, kv, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


def _of_strip(angles: Buffer | None, kv: PagedKV, strip: Strip) -> tuple[Buffer | None, PagedKV]:
    names = ("cache_positions", "context_lens", "page_offsets")
    own = kv._replace(**{name: getattr(kv, name).rows(*strip) for name in names})
    return None if angles is None else angles.rows(*strip), own
