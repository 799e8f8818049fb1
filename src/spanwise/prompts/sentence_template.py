"""Writes a text, or a query and a document, with a chat template, as rerankers and some embedders are trained."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Prompt, Span, Tokens
from spanwise.prompts import truncation
from spanwise.prompts.chat.conversation import BYTES_PER_CHARACTER
from spanwise.prompts.chat.messages import text_part
from spanwise.prompts.parser import PromptParser, TokenizeOptions
from spanwise.utils import checks, preparation

MARK = secrets.token_hex(16)
"""A random marker, which no user can forge, that stands for content in a template's output."""


def names_pair_roles(source: str) -> bool:
    """Whether a template was written for pairs. One for chat may print any role, but names neither of these."""
    return all(re.search(f"""['"]{role}['"]""", source) for role in ("query", "document"))


@dataclass(frozen=True)
class SentenceTemplate:
    """A template with its settings. Its methods take each message's content by role, as text or as a parsed prompt."""

    parser: PromptParser
    source: str
    variables: Mapping[str, Any]
    is_structured: bool = False
    adds_special_tokens: bool = False
    system: str = ""

    def with_instruction(self, instruction: str, roles: list[str]) -> "SentenceTemplate":
        """Passes an instruction as the variable of that name if the template reads it, or as the system message."""

        def as_variable(text: str) -> SentenceTemplate:
            return replace(self, variables={**self.variables, "instruction": text})

        fillers = dict.fromkeys(roles, "a")
        if MARK in as_variable(MARK)._render(fillers):
            return as_variable(instruction)
        if MARK in replace(self, system=MARK)._render(fillers):
            return replace(self, system=instruction)
        message = "The chat template reads neither instruction nor a system message: put the instruction in the query."
        raise InvalidInputError(message, "instruction")

    def prompt(self, contents: Mapping[str, str | Prompt], options: TokenizeOptions) -> Prompt:
        """The parsed prompt. If it is truncated on the right, it keeps the template's ending, which is pooled."""
        marks = {role: f"<{MARK}{role}>" for role in contents}
        outline = self._render(marks)
        if lost := [role for role, mark in marks.items() if mark not in outline]:
            message = f"The chat template leaves out the message whose role is {lost[0]!r}: use one that writes it."
            raise InvalidInputError(message, "chat_template")
        keep = self.parser.kept_length(options, 0)
        options = replace(options, add_special_tokens=False, max_length=keep or self.parser.max_model_len)
        text = self._render({role: each if isinstance(each, str) else marks[role] for role, each in contents.items()})
        spans: list[Span] = []
        for at, part in enumerate(re.split(rf"<{MARK}(\w+)>", text)):
            spans += self.parser.read(contents[part] if at % 2 else part, options).spans
        opening, closing = (Tokens(tuple(ids)) for ids in self._frame())
        whole = Prompt(tuple(span for span in (opening, *spans, closing) if len(span)))
        if keep is None or len(whole) <= keep or options.truncation_side == "left":
            return whole
        ending = self._ending(list(contents))[-keep:]
        cut = truncation.truncated(whole, keep - len(ending), "right")
        return replace(cut, spans=(*cut.spans, Tokens(tuple(ending))) if ending else cut.spans)

    def _frame(self) -> tuple[list[int], list[int]]:
        return self.parser.require_tokenizer("chat_template").frame if self.adds_special_tokens else ([], [])

    def _ending(self, roles: list[str]) -> list[int]:
        """The tokens that end the prompt whatever its texts are."""
        encode = self.parser.require_tokenizer("chat_template").encode
        samples = [encode(self._render(dict.fromkeys(roles, text)), add_special_tokens=False) for text in "01"]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(*map(reversed, samples), strict=False))
        return [token for token, _ in shared][::-1] + self._frame()[1]

    def _render(self, contents: Mapping[str, str]) -> str:
        tokenizer, contents = self.parser.require_tokenizer("chat_template"), {"system": self.system, **contents}
        messages = [
            {"role": role, "content": [text_part(text)] if self.is_structured else text}
            for role, text in contents.items()
            if text or role != "system"
        ]
        length = checks.characters("prompt", [messages, dict(self.variables), self.source], tokenizer.max_characters)
        with preparation.scratch(length * BYTES_PER_CHARACTER, "prompt"):
            return str(
                tokenizer.apply_chat_template(messages, chat_template=self.source, tokenize=False, **self.variables)
            )
