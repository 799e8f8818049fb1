"""Incremental detokenisation."""

import codecs
import contextlib
import re
from collections.abc import Iterable

from spanwise.prompts.tokenizers.files import BYTE_OF
from spanwise.prompts.tokenizers.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class Detokenizer:
    """The text and bytes of single tokens. One is shared by all requests."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special_ids = frozenset(tokenizer.all_special_ids)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.text(self._anchor))
        self._pieces: dict[int, str] = {}
        self.has_byte_tokens = tokenizer.convert_tokens_to_ids("<0x80>") != tokenizer.unk_token_id
        """Whether the vocabulary has byte-fallback tokens such as `<0x80>`, as SentencePiece's do."""

    def text(self, ids: Iterable[int | None]) -> str:
        """The tokens' text as it is generated: with special tokens, and with no cleaning up of spaces."""
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def decode(self, token: int, continues: bool = True) -> str:
        """One token's text. If it `continues` earlier text, a word keeps its leading space."""
        return self.piece(token) if continues else self.text([token])

    def is_byte(self, token: int) -> bool:
        return bool(BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(token) or ""))

    def piece(self, token: int) -> str:
        """One token's text as a continuation of other text. An incomplete character shows as U+FFFD."""
        if token not in self._pieces:
            self._pieces[token] = self.text([*self._anchor, token])[self._anchor_length :]
        return self._pieces[token]

    def bytes_of(self, token: int) -> bytes:
        """One token's UTF-8 bytes, which may be only part of a character."""
        if INCOMPLETE in (text := self.piece(token)):
            name = self._tokenizer.convert_ids_to_tokens(token)
            if BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(name[3:5])
            if set(name) <= BYTE_OF.keys():
                return bytes(BYTE_OF[character] for character in name)
        return text.encode()

    def control_ids(self) -> dict[str, int]:
        """Maps names to ids, for special tokens and for added ones such as `<think>`, which are often unmarked."""
        tokenizer = self._tokenizer
        added = range(tokenizer.vocab_size, len(tokenizer))
        names = {token: tokenizer.convert_ids_to_tokens(token) or "" for token in (*self.special_ids, *added)}
        return {name: token for token, name in names.items() if token in self.special_ids or re.fullmatch("<.+>", name)}


class TextStream:
    """Detokenises one sequence a token at a time, and returns only whole characters.

    Joined, the results equal the text of all the tokens decoded at once.
    """

    def __init__(self, detokenizer: Detokenizer, continues: bool = True) -> None:
        self._detokenizer, self._continues = detokenizer, continues
        self._pending = b""  # the start of a character, so never more than three bytes
        self._is_broken = False

    def add(self, token: int) -> str:
        detokenizer = self._detokenizer
        text = detokenizer.piece(token) if self._continues else detokenizer.decode(token, continues=False)
        self._continues = True
        if not (text and (self._pending or self._is_broken or INCOMPLETE in text)):
            return text
        if detokenizer.has_byte_tokens:
            return self._add_byte(detokenizer.bytes_of(token)) if detokenizer.is_byte(token) else self.flush() + text
        text, used = codecs.utf_8_decode(data := self._pending + detokenizer.bytes_of(token), "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """Ends the text, and returns U+FFFD for the bytes of any incomplete character."""
        rest, self._pending, self._is_broken = self._pending, b"", False
        return INCOMPLETE * len(rest) if self._detokenizer.has_byte_tokens else rest.decode(errors="replace")

    def _add_byte(self, byte: bytes) -> str:
        """Adds a byte-fallback token. Once a run of them is invalid UTF-8, each is U+FFFD, as in the tokenizer."""
        data = self._pending + byte
        if not self._is_broken:
            with contextlib.suppress(UnicodeDecodeError):
                text, used = codecs.utf_8_decode(data, "strict", False)
                self._pending = data[used:]
                return text
        self._pending, self._is_broken = b"", True
        return INCOMPLETE * len(data)
