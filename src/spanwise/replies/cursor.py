"""Lets a parser read streamed text as if it were all there.

Each method is a generator that yields when it needs more text, so a parser built on them cannot tell where the chunks
were cut. At most part of a marker is kept between chunks, so parsing takes time linear in the text.
"""

import functools
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], object]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

GAP = r"\s{0,64}"
"""The whitespace within a marker. It is bounded, since an unfinished marker is read again with each chunk."""
ANYTHING, SPACE = regex.compile(".*", regex.DOTALL), regex.compile(r"\s*")
IN_STRING, BETWEEN_STRINGS = regex.compile(r'[^"\\\n]*'), regex.compile(r'[^"{}\[\]<]*')


def literal(marker: str) -> Pattern:
    return regex.compile(regex.escape(marker))


@functools.lru_cache(maxsize=256)
def _unfinished(pattern: Pattern) -> Pattern:
    """A pattern with only the partial matches of `pattern`, whose own search would skip them for a later whole one."""
    return regex.compile(f"(?:{pattern.pattern})(?!)", pattern.flags)


class Cursor:
    """A position in a text that arrives in chunks."""

    def __init__(self, echo: Sink | None = None) -> None:
        """`echo` gets all the text that is consumed."""
        self._text, self._at, self._ended, self._echo = "", 0, False, echo
        self._record: list[str] | None = None
        self._places: dict[Pattern, int] = {}

    def add(self, chunk: str, is_last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + chunk, 0, is_last
        self._places.clear()

    def start_record(self, consumed: str = "") -> None:
        """Keeps the text that is consumed from here on, after `consumed`."""
        self._record = [consumed]

    def end_record(self) -> str:
        record, self._record = self._record, None
        return "".join(record or ())

    def peek(self) -> Parse[str]:
        """Returns the next character without consuming it, or an empty string at the end of the text."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def ahead(self, pattern: Pattern) -> Parse[Match | None]:
        """Matches `pattern` against what comes next, once more text cannot change the result. It consumes nothing."""
        while not self._ended and pattern.fullmatch(self._text, self._at, partial=True):
            yield
        return pattern.match(self._text, self._at)

    def take(self, pattern: Pattern) -> Parse[Match | None]:
        """Consumes and returns the match of `pattern`, if it comes next."""
        if found := (yield from self.ahead(pattern)):
            self._advance(len(found[0]))
        return found

    def skip(self, pattern: Pattern) -> Parse[None]:
        """Consumes `pattern` if it comes next, or the start of it if the text ends there."""
        if not (yield from self.take(pattern)) and pattern.fullmatch(self._text, self._at, partial=True):
            self._advance(len(self._text) - self._at)

    def pass_on(self, characters: Pattern, sink: Sink) -> Parse[None]:
        """Consumes the longest run that matches `characters`, and passes it to `sink` as it arrives."""
        while (yield from self.peek()) and (run := characters.match(self._text, self._at)) and run[0]:
            sink(self._advance(len(run[0])))

    def run(self, characters: Pattern) -> Parse[str]:
        """Consumes and returns the longest run that matches `characters`."""
        parts: list[str] = []
        yield from self.pass_on(characters, parts.append)
        return "".join(parts)

    def until(self, patterns: Collection[Pattern], sink: Sink) -> Parse[Match | None]:
        """Passes all text before the first of `patterns` to `sink`, then consumes and returns its match, if any."""
        while (yield from self.peek()):
            places = [self._next_place(pattern, partial=False) for pattern in patterns]
            if not self._ended:
                places += [self._next_place(_unfinished(pattern), partial=True) for pattern in patterns]
            plain = min(places, default=len(self._text)) - self._at
            for pattern in () if plain else patterns:
                if match := (yield from self.take(pattern)):
                    return match
            sink(self._advance(plain or 1))
        return None

    def pass_json(self, sink: Sink) -> Parse[None]:
        """Passes the JSON object or array that comes next, if any, to `sink`. A broken one ends at the next tag."""
        depth = 0
        while (character := (yield from self.peek())) in (("{", "[", "]", "}", '"') if depth else ("{", "[")):
            sink(self._advance(1))
            if character == '"':
                yield from self.pass_string(sink)
            elif not (depth := depth + (1 if character in "{[" else -1)):
                return
            yield from self.pass_on(BETWEEN_STRINGS, sink)

    def json(self) -> Parse[str]:
        """Consumes and returns any whitespace, and the JSON object or array that follows it."""
        parts = [(yield from self.run(SPACE))]
        yield from self.pass_json(parts.append)
        return "".join(parts)

    def pass_string(self, sink: Sink) -> Parse[None]:
        """Passes the rest of a JSON string, with its closing quotation mark, to `sink`."""
        yield from self.pass_on(IN_STRING, sink)
        while (yield from self.peek()) == "\\":
            sink(self._advance(1) + self._advance(len((yield from self.peek()))))
            yield from self.pass_on(IN_STRING, sink)
        if (yield from self.peek()) == '"':
            sink(self._advance(1))

    def _next_place(self, pattern: Pattern, partial: bool) -> int:
        """Where `pattern` matches next. That is cached, or each section of a long chunk would search all the rest."""
        if self._places.get(pattern, -1) < self._at:
            found = pattern.search(self._text, self._at, partial=partial)
            self._places[pattern] = found.start() if found else len(self._text)
        return self._places[pattern]

    def _advance(self, count: int) -> str:
        self._at += count
        consumed = self._text[self._at - count : self._at]
        if self._record is not None:
            self._record.append(consumed)
        if self._echo is not None:
            self._echo(consumed)
        return consumed
