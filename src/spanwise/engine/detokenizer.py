"""Turns tokens into text as they arrive."""

import re

from spanwise.prompts.tokenizer import Tokenizer
from spanwise.prompts.tokenizer_files import BYTE_OF

INCOMPLETE = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special_ids = frozenset(tokenizer.all_special_ids)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._pieces: dict[int, str] = {}

    def decode(self, ids: list[int], continues: bool = True) -> str:
        """As the continuation of some text, a word keeps its leading space."""
        if not continues:
            return self._tokenizer.decode(ids)
        return self.piece(ids[0]) if len(ids) == 1 else self._after_anchor(ids)

    def piece(self, token: int) -> str:
        """One token's text. Part of a character shows as U+FFFD."""
        if token not in self._pieces:
            self._pieces[token] = self._after_anchor([token])
        return self._pieces[token]

    def bytes_of(self, token: int) -> bytes:
        if INCOMPLETE in (text := self.piece(token)):
            name = self._tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
            if set(name) <= BYTE_OF.keys():
                return bytes(BYTE_OF[character] for character in name)
        return text.encode()

    def control_ids(self) -> dict[str, int]:
        """By name: the special tokens, and added ones such as `<think>`, which many tokenizers leave unmarked."""
        tokenizer = self._tokenizer
        added = range(tokenizer.vocab_size, len(tokenizer))
        names = {token: tokenizer.convert_ids_to_tokens(token) or "" for token in (*self.special_ids, *added)}
        return {name: token for token, name in names.items() if token in self.special_ids or re.fullmatch("<.+>", name)}

    def _after_anchor(self, ids: list[int]) -> str:
        return self._tokenizer.decode(self._anchor + ids)[self._anchor_length :]


class TextStream:
    """Gives whole characters only. Joined, they equal the tokens decoded at once."""

    def __init__(self, detokenizer: Detokenizer, continues: bool = True) -> None:
        self._detokenizer, self._continues = detokenizer, continues
        self._pending: list[int] = []  # tokens since the text last ended on a whole character
        self._given = 0

    def add(self, token: int) -> str:
        self._pending = [*self._pending, token]  # so that a shallow copy is a fork
        text = self._detokenizer.decode(self._pending, self._continues)
        whole = text.rstrip(INCOMPLETE)
        new = whole[self._given :]
        if whole == text:
            self._pending, self._given, self._continues = [], 0, True
        else:
            self._given += len(new)
        return new

    def flush(self) -> str:
        """What is left of a character that was cut off."""
        rest = self._detokenizer.decode(self._pending, self._continues)[self._given :] if self._pending else ""
        self._pending, self._given = [], 0
        return rest
