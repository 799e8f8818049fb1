"""Separates a model's reasoning, between `<think>` and `</think>`, from the rest of its reply."""

from typing import Literal, NamedTuple

from spanwise.replies.cursor import SPACE, Cursor, Parse
from spanwise.replies.deltas import DeltaCollector

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["never", "possible", "begun"]
"""Whether a reply has no reasoning, may open with `<think>`, or continues reasoning that the prompt opened."""


class ReasoningParser(NamedTuple):
    """Parses the format of Qwen3 and DeepSeek-R1, in which reasoning can only open the reply."""

    thinking: Thinking = "possible"
    include_reasoning: bool = True
    """If False, the reasoning is parsed and then dropped."""

    def parse(self, text: Cursor, out: DeltaCollector) -> Parse[None]:
        """Consumes the reasoning, if there is any, and leaves `text` at what follows it."""
        if self.thinking == "never":
            return
        space = yield from text.run(SPACE)
        if (yield from text.take(THINK)) or self.thinking == "begun":
            out.begin_section()
            yield from text.until(END_THINK, out.reasoning if self.include_reasoning else lambda _: None)
            out.begin_section()
        else:
            out.content(space)
