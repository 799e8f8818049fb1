"""Maps a text's tokens back to its characters."""

from functools import partial
from typing import NamedTuple

from spanwise.prompts.tokenizers import long_texts
from spanwise.prompts.tokenizers.tokenizer import Tokenizer


class Piece(NamedTuple):
    """A token's spelling in the vocabulary, and the characters `[start, end)` of the text that it stands for."""

    spelling: str
    start: int
    end: int
    continues_word: bool


def pieces_of(tokenizer: Tokenizer, text: str, most: int, from_end: bool = False) -> list[Piece]:
    """The first (or last) `most` tokens of a text, without the special tokens that `encode` adds."""
    backend, encode = tokenizer._backend, partial(tokenizer.encode, add_special_tokens=False)
    measure = long_texts.measured(tokenizer.checked_text(text), encode, most, from_end)
    offsets: list[tuple[int, int]] = []

    def encode_with_offsets(part: str) -> list[int]:
        (encoding,) = backend.encode_batch([part], add_special_tokens=False)
        offsets.extend(encoding.offsets)
        return list(encoding.ids)

    tokens = list(zip(long_texts.encoded(measure, encode_with_offsets), offsets, strict=True))
    shift = len(text) - len(measure.text) if from_end else 0
    marks_subwords = bool(getattr(backend.model, "continuing_subword_prefix", None))

    def piece(token: int, start: int, end: int) -> Piece:
        if token == tokenizer.unk_token_id:
            return Piece(text[start:end], start, end, False)
        spelling = backend.id_to_token(token)
        if marks_subwords:
            return Piece(spelling, start, end, len(spelling) != end - start)
        return Piece(spelling, start, end, start > 0 and " " not in text[start - 1 : start + 1])

    kept = tokens[max(0, len(tokens) - most) :] if from_end else tokens[:most]
    return [piece(token, shift + start, shift + end) for token, (start, end) in kept]


def first_tokens(tokenizer: Tokenizer, text: str, count: int) -> str:
    """The start of a text that its first `count` tokens cover, less any character that they cover only in part."""
    pieces = pieces_of(tokenizer, text, count + 1)
    return text if len(pieces) <= count else text[: min(pieces[-2].end, pieces[-1].start)]


def spelled(tokenizer: Tokenizer, spellings: list[str]) -> str:
    """Joins the spellings of tokens, or of whole words, into text."""
    decoder = tokenizer._backend.decoder
    return " ".join(spellings) if decoder is None else str(decoder.decode(spellings))
