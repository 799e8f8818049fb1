"""Takes a large image through a tower some rows at a time, so that no step is long and no activation is large."""

from typing import Any

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import Kernels, PagedKV
from spanwise.layers.attention import Attention

CPU_WORK, GPU_WORK = 1 << 34, 1 << 41  # multiply-adds in a strip
MIN_ROWS, MAX_ROWS = 64, 8192

Strip = tuple[int, int]
"""Its first row, and one past its last."""


def strips(count: int, work_a_row: int, kernels: Kernels[Any]) -> list[Strip]:
    """Cuts `count` rows, each of which takes this many multiply-adds. No result depends on the cuts."""
    size = min(max((GPU_WORK if kernels.on_gpu else CPU_WORK) // work_a_row, MIN_ROWS), MAX_ROWS)
    return [(start, min(start + size, count)) for start in range(0, count, size)]


class StripAttention(Attention):
    """Every strip must be written before any attends. `angles` and `kv` are those of all the rows."""

    def write(self, x: Buffer, angles: Buffer, kv: PagedKV, strip: Strip) -> Buffer:
        """Stores a strip's keys and values, and gives its queries."""
        qkv, spec = self._qkv(x), self._spec
        self._kernels.write_kv(qkv, angles.rows(*strip), spec, _of_strip(kv, strip), self._norms)
        return self._kernels.take_columns(qkv, 0, spec.num_heads * spec.head_dim)

    def attend(
        self, queries: Buffer, angles: Buffer, kv: PagedKV, strip: Strip, residual: Buffer | None = None
    ) -> Buffer:
        mixed = self._kernels.attend(queries, angles.rows(*strip), self._spec, _of_strip(kv, strip), self._norms)
        return self._out(mixed, residual)


def _of_strip(kv: PagedKV, strip: Strip) -> PagedKV:
    names = ("cache_positions", "context_lens", "page_offsets")
    return kv._replace(**{name: getattr(kv, name).rows(*strip) for name in names})
