"""Turns a SentencePiece `tokenizer.model` into a tokenizer of the `tokenizers` library, which grammars need."""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from spanwise.prompts.tokenizers.merges import merges_by_score

SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
UNIGRAM, BPE = 1, 2
NEVER = -1e6  # the score of a piece that must never be matched in text


class Piece(NamedTuple):
    text: str
    score: float = 0
    kind: int = UNUSED


def read_sentencepiece(path: Path, config: dict[str, Any], added: dict[int, str]) -> Any:
    """Converts the model. A token in `added` replaces the piece with its id, as InternLM2's chat markers do."""
    saved = _parsed(path)
    trained, text = saved.trainer_spec, saved.normalizer_spec
    if trained.model_type not in (UNIGRAM, BPE) or trained.treat_whitespace_as_suffix:
        raise ValueError("only BPE and unigram models that put spaces before words are read")
    pieces = [Piece(piece.piece, piece.score, piece.type) for piece in saved.pieces]
    for name in ("unk", "bos", "eos"):
        if (id := getattr(trained, f"{name}_id")) >= 0:
            config.setdefault(f"{name}_token", pieces[id].text)
    for id, content in sorted(added.items()):
        if id == len(pieces) or pieces[id].text != content:
            pieces[id : id + 1] = [Piece(content)]

    whole = sorted((piece.text for piece in pieces if piece.kind == USER_DEFINED), key=len, reverse=True)
    if trained.model_type == BPE:
        model = _sentencepiece_bpe(pieces, pieces[trained.unk_id].text, trained.byte_fallback, bool(whole))
    else:
        scores = [(piece.text, piece.score if piece.kind in (NORMAL, USER_DEFINED) else NEVER) for piece in pieces]
        model = models.Unigram(scores, trained.unk_id, trained.byte_fallback)
    backend = tokenizers.Tokenizer(model)
    has_prefix = text.add_dummy_prefix and config.get("add_prefix_space") is not False
    backend.normalizer = space_normalizer(text.precompiled_charsmap, text.remove_extra_whitespaces, has_prefix)
    if whole:
        spelled = ("".join(f"\\x{{{ord(character):x}}}" for character in symbol) for symbol in whole)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(spelled)), "isolated")
    backend.decoder = space_decoder(has_prefix)
    backend.add_special_tokens([piece.text for piece in pieces if piece.kind in (UNKNOWN, CONTROL)])
    return backend


def read_fairseq_pieces(path: Path) -> Any:
    """Converts XLM-RoBERTa's model, whose ids are fairseq's: four special tokens, the pieces, and then the mask."""
    saved = _parsed(path)
    first = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    scores = [*first, *((piece.piece, piece.score) for piece in saved.pieces[3:]), ("<mask>", 0.0)]
    backend = tokenizers.Tokenizer(models.Unigram(scores, unk_id=3))
    if charsmap := saved.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    return backend


def _parsed(path: Path) -> Any:
    from sentencepiece import sentencepiece_model_pb2  # slow to import

    saved = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if not saved.HasField("normalizer_spec"):
        raise ValueError("it ends before its settings")
    return saved


def _sentencepiece_bpe(pieces: list[Piece], unknown: str, byte_fallback: bool, takes_whole: bool) -> Any:
    merges = merges_by_score({piece.text: piece.score for piece in pieces if piece.kind == NORMAL})
    ids = {piece.text: id for id, piece in enumerate(pieces)}
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback, ignore_merges=takes_whole
    )


def space_normalizer(charsmap: bytes, removes_extra_spaces: bool, has_prefix: bool) -> Any:
    """SentencePiece's normalisation, which spells each space as `SPACE`, and with `has_prefix` starts with one."""
    steps: list[Any] = [normalizers.Precompiled(charsmap)] if charsmap else []
    if removes_extra_spaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if has_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def space_decoder(has_prefix: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if has_prefix else steps)
