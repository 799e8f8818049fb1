"""A prompt is a list of spans, whatever it was made from."""

import hashlib
import struct
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from spanwise.core.errors import InvalidInputError

if TYPE_CHECKING:
    from torch import Tensor

    from spanwise.lora.adapter import Adapter


class ModelInputs(Protocol):
    """Collects a step's input embeddings, in order."""

    def add_tokens(self, ids: Sequence[int]) -> None: ...

    def add_embeddings(self, rows: "NDArray[np.float32] | Tensor") -> None:
        """`rows` is `[length, hidden size]`."""

    def add_tile(self, tile: "Tile", rows: range) -> None:
        """Adds some of a tile's rows. If it is not encoded yet, they are all of them, and the tower runs now."""


class Span(ABC):
    """Consecutive positions of a prompt that have one kind of input."""

    token_type: int = 0
    """Which text of a pair it belongs to. Only encoders read it, and they cache nothing."""
    offsets: NDArray[np.int32] | None = None
    """`[length, axes]`: its rotary positions, counted from the one that a token would have in its place.

    What follows resumes at the largest + 1. The axes are one, or M-RoPE's time, height and width. None is 0, 1, 2...
    """
    is_bidirectional: bool = False
    """Whether its positions attend to its later ones too. No step then ends within it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def cut(self, start: int, stop: int) -> "Span":
        """The span of its positions [start, stop). `stop` may lie past the end."""

    @abstractmethod
    def add_to(self, inputs: ModelInputs) -> None:
        """Gives the model its input for each position."""

    @abstractmethod
    def identity(self) -> bytes:
        """Bytes that determine the rows, for the prefix cache.

        Each position is written by itself and opens with a signed 64-bit tag, so the bytes do not
        depend on where spans were cut, and no kind of span can pass for another.
        """

    @property
    def token_ids(self) -> Sequence[int | None]:
        """Each position's token id, or None where the input is no token."""
        return [None] * len(self)

    @property
    def awaited_tile(self) -> "Tile | None":
        """A tile that must be encoded, over several steps, before this span can be computed."""
        return None


@dataclass(frozen=True)
class Tokens(Span):
    """A span of token ids."""

    ids: tuple[int, ...]
    token_type: int = 0

    @staticmethod
    @cache
    def of(token: int) -> "Tokens":
        """The span of one token. Every decoding sequence needs one in every step, so each is made only once."""
        return Tokens((token,))

    def __len__(self) -> int:
        return len(self.ids)

    def cut(self, start: int, stop: int) -> "Tokens":
        return Tokens(self.ids[start:stop], self.token_type)

    def add_to(self, inputs: ModelInputs) -> None:
        inputs.add_tokens(self.ids)

    def identity(self) -> bytes:
        return np.array(self.ids, np.int64).tobytes()

    @property
    def token_ids(self) -> Sequence[int]:
        return self.ids


@dataclass(frozen=True, eq=False)
class Vectors(Span):
    """A span of input embeddings, `[length, hidden size]`."""

    rows: NDArray[np.float32]
    token_type: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, start: int, stop: int) -> "Vectors":
        return Vectors(self.rows[start:stop], self.token_type)

    def add_to(self, inputs: ModelInputs) -> None:
        inputs.add_embeddings(self.rows)

    def identity(self) -> bytes:
        tag = np.int64(-1).tobytes()
        return b"".join(tag + row.tobytes() for row in self.rows)


@dataclass(frozen=True, eq=False)
class DeviceVectors(Vectors):
    """Rows that were given on a GPU, where the model reads them. Their copy on the host identifies them."""

    rows: "Tensor"  # type: ignore[assignment]
    host: NDArray[np.float32] = field(kw_only=True)

    def cut(self, start: int, stop: int) -> "DeviceVectors":
        return DeviceVectors(self.rows[start:stop], self.token_type, host=self.host[start:stop])

    def identity(self) -> bytes:
        return Vectors(self.host).identity()


@dataclass(eq=False)
class Tile:
    """One input of a vision tower, an image or a part of one. Once encoded, it holds the embeddings instead."""

    digest: bytes
    load: Callable[[], Mapping[str, NDArray[Any]]] | None = None
    """Gives the tower's named inputs. It may decode an image again, so that a long batch need not keep every one."""
    embeddings: NDArray[np.float32] | None = None
    adapter: "Adapter | None" = None
    """The adapter that the tower runs with."""

    @classmethod
    def of_pixels(cls, pixels: NDArray[np.uint8], adapter: "Adapter | None" = None) -> "Tile":
        return cls(_digest({"pixels": pixels}), lambda: {"pixels": pixels}, adapter=adapter)

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, NDArray[np.float32]]) -> "Tile":
        return cls(_digest(tensors), lambda: tensors)

    @classmethod
    def of_embeddings(cls, rows: NDArray[np.float32]) -> "Tile":
        return cls(_digest({"embeddings": rows}), embeddings=rows)

    def inputs(self) -> Mapping[str, NDArray[Any]]:
        """The tower's inputs, of which there are none once it is encoded."""
        return {} if self.load is None else self.load()

    def set_embeddings(self, rows: NDArray[np.float32]) -> None:
        self.embeddings, self.load, self.adapter = rows, None, None


def _digest(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.shape, array.dtype.name)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


@dataclass(frozen=True, eq=False)
class Encoded(Span):
    """A span of image embeddings: some of the rows that a vision tower makes of a tile."""

    tile: Tile
    rows: range
    offsets: NDArray[np.int32] | None = None
    is_bidirectional: bool = False
    is_whole: bool = False
    """If set, it is never cut, and is encoded in the step that computes it. Otherwise its tile is encoded ahead."""

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, start: int, stop: int) -> "Encoded":
        if self.is_whole and (start > 0 or stop < len(self)):
            raise InvalidInputError("An image cannot be truncated: send a smaller one.", "truncate_prompt_tokens")
        offsets = None if self.offsets is None else self.offsets[start:stop]
        return replace(self, rows=self.rows[start:stop], offsets=offsets)

    def add_to(self, inputs: ModelInputs) -> None:
        inputs.add_tile(self.tile, self.rows)

    def identity(self) -> bytes:
        """The digest covers the whole tile, so it also determines the later rows that a bidirectional one sees."""
        offsets = np.empty((len(self), 0), np.int32) if self.offsets is None else self.offsets
        return b"".join(
            struct.pack("qq?B", -2, row, self.is_bidirectional, len(own)) + own.tobytes() + self.tile.digest
            for row, own in zip(self.rows, offsets, strict=True)
        )

    @property
    def awaited_tile(self) -> Tile | None:
        return self.tile if self.tile.embeddings is None and not self.is_whole else None


@dataclass(frozen=True)
class Prompt:
    """A parsed prompt: its spans in order, and the text that they came from, if any."""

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

    @property
    def tiles(self) -> list[Tile]:
        return [span.tile for span in self.spans if isinstance(span, Encoded)]

    @cached_property
    def positions(self) -> Sequence[int]:
        """Each position's rotary position on the first axis, and then that of the first token after the prompt."""
        if all(span.offsets is None for span in self.spans):
            return range(len(self) + 1)
        positions, start = list[int](), 0
        for span in self.spans:
            offsets = np.arange(len(span))[:, None] if span.offsets is None else span.offsets
            positions += (start + offsets[:, 0]).tolist()
            start += int(offsets.max(initial=-1)) + 1
        return [*positions, start]

    def chunk_end(self, start: int, stop: int) -> int:
        """Where a step that would compute positions [start, stop) may end.

        Within a bidirectional span it may not. It then ends before the span or, if that leaves nothing, after it.
        """
        if stop >= len(self) or not self.spans[index := bisect_right(self._starts, stop) - 1].is_bidirectional:
            return stop
        return self._starts[index] if self._starts[index] > start else self._starts[index + 1]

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
