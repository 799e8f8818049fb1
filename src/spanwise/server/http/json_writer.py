"""Writes JSON a piece at a time, so that a large response is never in memory whole and never holds the GIL for long."""

import base64
import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray
from pydantic_core import to_json

Json = dict[str, Any]

PIECE = 1 << 18
NUMBERS_PER_PIECE = 1 << 14

_MARK = secrets.token_hex(16)
"""The placeholder for a deferred value. It is random, so that no user's text can forge it."""


class Deferred:
    """A JSON value whose text is made as it is sent."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = pieces


class Shared:
    """JSON text that is encoded once, for a response that repeats it `uses` times. It is freed after the last use."""

    def __init__(self, pieces: Iterable[bytes], uses: int) -> None:
        self._source, self._uses, self._made = iter(pieces), uses, list[bytes]()

    def __iter__(self) -> Iterator[bytes]:
        self._uses -= 1
        made = self._made
        if not self._uses:
            self._made = []
        yield from made
        while piece := join_pieces(self._source):
            if self._uses:
                made.append(piece)
            yield piece


def json_pieces(content: Any) -> Iterator[bytes]:
    """Encodes `content`, which may hold `Deferred` values anywhere, as pieces of JSON text."""
    deferred: list[Deferred] = []

    def mark(value: Deferred) -> str:
        deferred.append(value)
        return _MARK

    text = to_json(content, inf_nan_mode="null", fallback=mark)
    first, *rest = text.split(f'"{_MARK}"'.encode()) if deferred else [text]
    yield first
    for value, following in zip(deferred, rest, strict=True):
        yield from value.pieces
        yield following


def items(values: Iterable[Any]) -> Iterator[bytes]:
    """Encodes values as a run of array items, each with a comma before it, for `array`."""
    for value in values:
        yield b","
        yield from json_pieces(value)


def array(*runs: Iterable[bytes]) -> Deferred:
    """A JSON array that concatenates runs from `items` or `scalar_items`."""

    def pieces() -> Iterator[bytes]:
        body = itertools.chain(*runs)
        yield b"[" + next(body, b",")[1:]
        yield from body
        yield b"]"

    return Deferred(pieces())


def scalar_items(values: list[Any]) -> Iterator[bytes]:
    """A faster form of `items`, for numbers and short strings."""
    for at in range(0, len(values), NUMBERS_PER_PIECE):
        yield b"," + to_json(values[at : at + NUMBERS_PER_PIECE], inf_nan_mode="null")[1:-1]


def tensor_json(tensor: NDArray[Any]) -> Any:
    """An array as nested JSON lists, which are deferred if it is large."""
    if tensor.size <= NUMBERS_PER_PIECE:
        return tensor.tolist()
    if (rows := NUMBERS_PER_PIECE // tensor[0].size) == 0:
        return array(items(map(tensor_json, tensor)))
    parts = (tensor[start : start + rows] for start in range(0, len(tensor), rows))
    return array(piece for part in parts for piece in scalar_items(part.tolist()))


def base64_json(data: Iterable[bytes]) -> Deferred:
    """A JSON string that holds the base64 of these bytes."""

    def pieces() -> Iterator[bytes]:
        rest = b""
        yield b'"'
        for piece in data:
            rest += piece
            yield base64.b64encode(rest[: (whole := len(rest) - len(rest) % 3)])
            rest = rest[whole:]
        yield base64.b64encode(rest) + b'"'

    return Deferred(pieces())


def join_pieces(pieces: Iterator[bytes]) -> bytes:
    """Joins the next pieces into about `PIECE` bytes. The result is shorter than that only when they run out."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= PIECE:
            break
    return bytes(chunk)
