"""Turns tokens into text as they arrive."""

import functools

from spanwise.prompts.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes tokens as the continuation of some text, so that a word keeps its leading space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special_ids = frozenset(tokenizer.all_special_ids)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self.piece = functools.cache(functools.partial(_piece, tokenizer, self._anchor, self._anchor_length))
        """One token's text. Part of a character shows as U+FFFD."""

    def decode(self, ids: list[int]) -> str:
        return _piece(self._tokenizer, self._anchor, self._anchor_length, *ids)


def _piece(tokenizer: Tokenizer, anchor: list[int], anchor_length: int, *ids: int) -> str:
    return tokenizer.decode([*anchor, *ids])[anchor_length:]


class TextStream:
    """Gives whole characters only. Joined, they equal the tokens decoded at once."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._pending: list[int] = []  # tokens since the text last ended on a whole character
        self._given = 0

    def add(self, token: int) -> str:
        self._pending.append(token)
        pending = self._pending
        text = self._detokenizer.piece(token) if len(pending) == 1 else self._detokenizer.decode(pending)
        whole = text.rstrip(INCOMPLETE)
        new = whole[self._given :]
        if whole == text:
            self._pending, self._given = [], 0
        else:
            self._given += len(new)
        return new

    def flush(self) -> str:
        """What is left of a character that was cut off."""
        rest = self._detokenizer.decode(self._pending)[self._given :] if self._pending else ""
        self._pending, self._given = [], 0
        return rest
