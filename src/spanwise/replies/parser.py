"""Splits one answer into pieces, which are the same however its text is cut into chunks."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from spanwise.replies.cursor import SPACE, Cursor, Reading
from spanwise.replies.formats import Reader, read_content
from spanwise.replies.pieces import Collector, Piece

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["never", "possible", "begun"]


@dataclass(frozen=True)
class AnswerForm:
    thinking: Thinking = "possible"
    read: Reader = read_content
    """Reads what follows the reasoning."""
    tools: Collection[str] = ()
    parallel: bool = True
    shows_reasoning: bool = True


class AnswerParser:
    def __init__(self, form: AnswerForm) -> None:
        self._text, self._out = Cursor(), Collector(form.tools, form.parallel)
        self._reading = _read(form, self._text, self._out)

    @property
    def calls(self) -> int:
        return self._out.calls

    def feed(self, chunk: str, is_last: bool) -> list[Piece]:
        self._text.add(chunk, is_last)
        next(self._reading, None)
        found, self._out.pieces, pieces = self._out.pieces, [], list[Piece]()
        for kind, run in groupby(found, lambda piece: piece.kind):
            texts = [piece.text for piece in run]
            pieces += [Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
        return pieces


def _read(form: AnswerForm, text: Cursor, out: Collector) -> Reading[None]:
    if form.thinking != "never":
        space = yield from text.run(SPACE)
        if (yield from text.take(THINK)) or form.thinking == "begun":
            out.begin_section()
            yield from text.until(END_THINK, out.reasoning if form.shows_reasoning else lambda _: None)
            out.begin_section()
        else:
            out.content(space)
    yield from form.read(text, out)
    out.end()
