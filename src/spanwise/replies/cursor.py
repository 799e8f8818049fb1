"""Lets a parser read streamed text as if it were all there.

Each method is a generator that yields when it needs more text, so a parser built on them cannot tell where the chunks
were cut. At most part of a marker is kept between chunks, so parsing takes time linear in the text.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], object]

ANYTHING, SPACE = re.compile(".*", re.DOTALL), re.compile(r"\s*")
IN_STRING, BETWEEN_STRINGS = re.compile(r'[^"\\\n]*'), re.compile(r'[^"{}\[\]<]*')


class Cursor:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False

    def add(self, chunk: str, is_last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + chunk, 0, is_last

    def peek(self) -> Parse[str]:
        """Returns the next character without consuming it, or an empty string at the end of the text."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, marker: str) -> Parse[str]:
        """Consumes and returns `marker` if it comes next, and otherwise returns an empty string."""
        while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
            if self._ended or not marker.startswith(ahead):
                return ""
            yield
        return self._advance(len(marker))

    def pass_on(self, characters: re.Pattern[str], sink: Sink) -> Parse[None]:
        """Consumes the longest run that matches `characters`, and passes it to `sink` as it arrives."""
        while (yield from self.peek()) and (run := characters.match(self._text, self._at)) and run[0]:
            sink(self._advance(len(run[0])))

    def run(self, characters: re.Pattern[str]) -> Parse[str]:
        """Consumes and returns the longest run that matches `characters`."""
        parts: list[str] = []
        yield from self.pass_on(characters, parts.append)
        return "".join(parts)

    def until(self, marker: str, sink: Sink) -> Parse[str]:
        """Passes all text before `marker` to `sink`. Consumes and returns the marker, or "" if the text ends first."""
        others = re.compile(f"[^{re.escape(marker[0])}]*")
        while True:
            yield from self.pass_on(others, sink)
            if (found := (yield from self.take(marker))) or not (yield from self.peek()):
                return found
            sink(self._advance(1))

    def pass_json(self, sink: Sink) -> Parse[None]:
        """Passes the JSON object or array that comes next, if any, to `sink`. A broken one ends at the next tag."""
        depth = 0
        while (character := (yield from self.peek())) in (("{", "[", "]", "}", '"') if depth else ("{", "[")):
            sink(self._advance(1))
            if character == '"':
                yield from self._pass_string(sink)
            elif not (depth := depth + (1 if character in "{[" else -1)):
                return
            yield from self.pass_on(BETWEEN_STRINGS, sink)

    def json(self) -> Parse[str]:
        """Consumes and returns any whitespace, and the JSON object or array that follows it."""
        parts = [(yield from self.run(SPACE))]
        yield from self.pass_json(parts.append)
        return "".join(parts)

    def _pass_string(self, sink: Sink) -> Parse[None]:
        yield from self.pass_on(IN_STRING, sink)
        while (yield from self.take("\\")):
            sink("\\" + self._advance(len((yield from self.peek()))))
            yield from self.pass_on(IN_STRING, sink)
        sink((yield from self.take('"')))

    def _advance(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]
