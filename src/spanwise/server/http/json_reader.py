"""Parses a JSON body a piece at a time, and claims the memory for each piece first.

pydantic's parser holds the GIL, so one call on a large body would stall streaming for seconds. This module finds where
the text can be cut, and gives that parser one piece at a time.
"""

import re
from typing import Any

import numpy as np
from pydantic_core import from_json

from spanwise.core.errors import InvalidInputError
from spanwise.server.http import limits
from spanwise.utils import preparation

PIECE = 1 << 18
MAX_LARGE_DEPTH = 32  # the nesting allowed of values that are each longer than a piece
LONGEST_ESCAPE = len(r"\ud83c\udf0a")
BYTES_PER_VALUE, BYTES_PER_OBJECT = 48, 160

_NOT_BLANK = re.compile(rb"[^ \t\r\n]")
_CLOSING = {b"[": b"]", b"{": b"}"}
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def parse_json(data: bytes | bytearray, start: int = 0) -> Any:
    """Parses `data[start:]`, and raises `ValueError` if it is not JSON."""
    if len(data) - start <= PIECE:
        preparation.hold(parsed_size(data), "body")
        return from_json(data[start:])  # it refuses nesting past 200
    reader = _Reader(data, start)
    try:
        value = reader.value(0)
        if reader.peek():
            raise ValueError("trailing characters")
    except InvalidInputError:
        raise
    except ValueError as error:
        raise ValueError(f"{str(error).partition(' at line ')[0]}, after byte {reader.at}") from None
    return value


def parsed_size(text: bytes | bytearray, marks: bytes | bytearray | None = None) -> int:
    """An upper bound on the memory of `text` once parsed. `marks` is the text without the contents of its strings."""
    values, objects = _counts(text if marks is None else marks)
    return len(text) * _width(text) + values * BYTES_PER_VALUE + objects * BYTES_PER_OBJECT


def _counts(marks: bytes | bytearray) -> tuple[int, int]:
    """Upper bounds on the number of values, and on the number of lists, objects and strings."""
    containers = marks.count(b"[") + marks.count(b"{")
    return marks.count(b",") + containers, marks.count(b'"') // 2 + containers


def _width(text: bytes | bytearray) -> int:
    """The bytes that Python may need for each character. One character outside ASCII can widen a whole string."""
    return 1 if text.isascii() and b"\\u" not in text else 4


class _Reader:
    def __init__(self, data: bytes | bytearray, start: int) -> None:
        self._data, self.at = data, start
        self._values = self._objects = 0

    def peek(self) -> bytes:
        """Skips whitespace and returns the next character, which is empty at the end of the text."""
        while self.at < len(self._data):
            if found := _NOT_BLANK.search(self._data, self.at, self.at + PIECE):
                self.at = found.start()
                return bytes(found[0])
            self.at += PIECE
        return b""

    def value(self, depth: int) -> Any:
        if (first := self.peek()) in _CLOSING:
            if depth == MAX_LARGE_DEPTH:
                raise ValueError("recursion limit exceeded")
            return self._container(first, depth)
        if first == b'"':
            return self._string()
        token = re.split(rb"[\s,\]}]", self._data[self.at : self.at + PIECE], maxsplit=1)[0]
        scalar, self.at = from_json(token), self.at + len(token)
        return scalar

    def _container(self, opening: bytes, depth: int) -> Any:
        closing, whole = _CLOSING[opening], list[Any]() if opening == b"[" else dict[str, Any]()
        self.at += 1
        is_empty = self.peek() == closing
        while not is_empty:
            if (items := self._whole_items(opening)) is None:  # the next is longer than a piece
                items = [self.value(depth + 1)] if opening == b"[" else {self._key(): self.value(depth + 1)}
            whole.extend(items) if isinstance(whole, list) else whole.update(items)
            if self.peek() == closing:
                break
            self._expect(b",")
        self.at += 1
        return whole

    def _whole_items(self, opening: bytes) -> Any:
        """Parses as many of a container's items as end within one piece. Returns None if the first does not."""
        self.peek()
        text = np.frombuffer(self._unescaped(), np.uint8)
        is_quote = text == ord('"')
        is_outside = ~np.logical_xor.accumulate(is_quote)
        depths = np.cumsum(_DEPTH_CHANGE[text] * is_outside, dtype=np.int32)
        closings, commas = np.flatnonzero(depths < 0), np.flatnonzero((text == ord(",")) & is_outside & (depths == 0))
        if not len(closings) and not len(commas):
            return None
        end = int(closings[0] if len(closings) else commas[-1])
        piece, marks = self._data[self.at : self.at + end], text[:end][(is_outside | is_quote)[:end]].tobytes()
        self._count(marks)
        preparation.hold(parsed_size(piece, marks), "body")
        if not (items := from_json(opening + piece + _CLOSING[opening])):
            raise ValueError("expected value")
        self.at += end
        return items

    def _key(self) -> str:
        if self.peek() != b'"':
            raise ValueError("key must be a string")
        key = self._string()
        self._expect(b":")
        return key

    def _string(self) -> str:
        self.at += 1
        text, size, claimed, width = "", 0, 0, 1
        while True:
            end = self._unescaped().find(b'"')
            piece = self._data[self.at : self.at + (PIECE if end < 0 else end)]
            if end < 0 and len(piece) < PIECE:
                raise ValueError("EOF while parsing a string")
            size, width = size + len(piece), max(width, _width(piece))
            preparation.hold(size * width - claimed, "body")
            part, length = _characters(piece, may_cut=end < 0)
            text += part  # which CPython does in place, where a join would copy the whole at once
            self.at, claimed = self.at + length, size * width
            if end >= 0:
                self.at += 1
                return text

    def _unescaped(self) -> bytes | bytearray:
        """The next piece with its escaped quotes masked, so that every quotation mark opens or closes a string."""
        return self._data[self.at : self.at + PIECE].replace(b"\\\\", b"..").replace(b'\\"', b"..")

    def _expect(self, mark: bytes) -> None:
        if self.peek() != mark:
            raise ValueError(f"expected `{mark.decode()}`")
        self.at += 1

    def _count(self, marks: bytes) -> None:
        values, objects = _counts(marks)
        self._values, self._objects = self._values + values, self._objects + objects
        if self._values > limits.MAX_JSON_VALUES:
            raise InvalidInputError(
                f"The body has over {limits.MAX_JSON_VALUES} values: send tensors as base64.", "body"
            )
        if self._objects > limits.MAX_JSON_OBJECTS:
            message = f"The body has over {limits.MAX_JSON_OBJECTS} lists, objects and strings: send fewer."
            raise InvalidInputError(message, "body")


def _characters(piece: bytes | bytearray, may_cut: bool) -> tuple[str, int]:
    """Decodes part of a JSON string, and returns the text and the number of bytes consumed.

    With `may_cut`, the piece may end inside an escape or a character, whose bytes are left for the next piece.
    """
    for length in range(len(piece), len(piece) - LONGEST_ESCAPE * may_cut, -1):
        try:
            return from_json(b'"' + piece[:length] + b'"'), length
        except ValueError:
            continue
    return from_json(b'"' + piece + b'"'), len(piece)
