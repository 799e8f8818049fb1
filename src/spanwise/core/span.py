"""A prompt is a list of spans, whatever it was made from."""

import hashlib
import struct
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from spanwise.core.errors import InvalidInputError

if TYPE_CHECKING:
    from torch import Tensor

    from spanwise.lora.adapter import Adapter


class Span(ABC):
    """A stretch of positions that the runner can turn into embedding rows."""

    segment: int = 0
    """Which text of a pair it belongs to. Only encoders look, and they cache nothing."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def cut(self, start: int, stop: int) -> "Span": ...

    @abstractmethod
    def identity(self) -> bytes:
        """Bytes that determine the rows, for the prefix cache.

        Each position is written by itself and opens with a signed 64-bit tag, so the bytes do not
        depend on where spans were cut, and no kind of span can pass for another.
        """

    @property
    def token_ids(self) -> Sequence[int | None]:
        return [None] * len(self)

    @property
    def advances(self) -> list[bool]:
        """For each position, whether the next one's rotary position is later. Cache indices always are."""
        return [True] * len(self)

    @property
    def is_ready(self) -> bool:
        """If not, the runner must first prepare it, over several steps."""
        return True


@dataclass(frozen=True)
class Tokens(Span):
    ids: tuple[int, ...]
    segment: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    def cut(self, start: int, stop: int) -> "Tokens":
        return Tokens(self.ids[start:stop], self.segment)

    def identity(self) -> bytes:
        return np.array(self.ids, np.int64).tobytes()

    @property
    def token_ids(self) -> Sequence[int]:
        return self.ids


@dataclass(frozen=True, eq=False)
class Vectors(Span):
    """Embedding rows, `[length, hidden size]`."""

    rows: NDArray[np.float32]
    segment: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, start: int, stop: int) -> "Vectors":
        return Vectors(self.rows[start:stop], self.segment)

    def identity(self) -> bytes:
        tag = np.int64(-1).tobytes()
        return b"".join(tag + row.tobytes() for row in self.rows)


@dataclass(frozen=True, eq=False)
class DeviceVectors(Vectors):
    """Rows that were given on a GPU, where the model reads them. Their copy on the host identifies them."""

    rows: "Tensor"  # type: ignore[assignment]
    host: NDArray[np.float32] = field(kw_only=True)

    def cut(self, start: int, stop: int) -> "DeviceVectors":
        return DeviceVectors(self.rows[start:stop], self.segment, host=self.host[start:stop])

    def identity(self) -> bytes:
        return Vectors(self.host).identity()


@dataclass(frozen=True, eq=False)
class Media(Span):
    """Named tensors that the model itself turns into `length` rows."""

    tensors: dict[str, NDArray[np.float32]]
    length: int

    def __len__(self) -> int:
        return self.length

    def cut(self, start: int, stop: int) -> "Media":
        if start > 0 or stop < self.length:
            raise InvalidInputError("An image cannot be truncated: send a smaller one.", "truncate_prompt_tokens")
        return self

    def identity(self) -> bytes:
        content = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            content.update(repr((name, tensor.shape)).encode() + tensor.tobytes())
        return (np.int64(-2).tobytes() + content.digest()) * self.length


@dataclass(eq=False)
class Tile:
    """A square of an image. It can give its pixels until a tower has made its rows, and then holds those."""

    digest: bytes
    pixels: Callable[[], NDArray[np.uint8]] | None = None
    """It may decode the image again, so that a long batch need not keep every image's."""
    rows: NDArray[np.float32] | None = None
    pixel_bytes: int = 0
    adapter: "Adapter | None" = None
    """The one that the tower takes for it."""

    @classmethod
    def of_pixels(cls, pixels: NDArray[np.uint8], adapter: "Adapter | None" = None) -> "Tile":
        return cls(hashlib.sha256(b"pixels" + pixels.tobytes()).digest(), lambda: pixels, None, pixels.nbytes, adapter)

    @classmethod
    def of_rows(cls, rows: NDArray[np.float32]) -> "Tile":
        return cls(hashlib.sha256(b"rows" + rows.tobytes()).digest(), rows=rows)


@dataclass(frozen=True, eq=False)
class Picture(Span):
    """Some of a view's rows."""

    view: Tile
    rows: range
    shared_position_rows: range
    """Those whose rotary position the next row shares."""

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, start: int, stop: int) -> "Picture":
        return Picture(self.view, self.rows[start:stop], self.shared_position_rows)

    def identity(self) -> bytes:
        return b"".join(
            struct.pack("qq?", -3, row, row in self.shared_position_rows) + self.view.digest for row in self.rows
        )

    @property
    def advances(self) -> list[bool]:
        return [row not in self.shared_position_rows for row in self.rows]

    @property
    def is_ready(self) -> bool:
        return self.view.rows is not None


@dataclass(frozen=True)
class Prompt:
    spans: tuple[Span, ...]
    text: str | None = None
    cache_salt: str | None = None
    truncated: bool = False
    """Whether the spans are only a part of `text`."""

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def token_ids(self) -> list[int | None]:
        return [token for span in self.spans for token in span.token_ids]

    @cached_property
    def positions(self) -> Sequence[int]:
        """Each position's rotary position, and then that of the first token after the prompt."""
        if all(all(span.advances) for span in self.spans):
            return range(len(self) + 1)
        return list(accumulate((step for span in self.spans for step in span.advances), initial=0))

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self.spans), initial=0))

    def cut(self, start: int, stop: int) -> list[Span]:
        """The parts of the spans that lie in positions [start, stop)."""
        parts = []
        for index in range(bisect_right(self._starts, start) - 1, len(self.spans)):
            offset = self._starts[index]
            if offset >= stop:
                break
            parts.append(self.spans[index].cut(max(start - offset, 0), stop - offset))
        return parts
