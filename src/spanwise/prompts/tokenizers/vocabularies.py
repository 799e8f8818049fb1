"""Builds a `tokenizers.Tokenizer` from a vocabulary, for a checkpoint that has no tokenizer.json."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from spanwise.core.errors import CheckpointError
from spanwise.prompts.tokenizers import classes
from spanwise.prompts.tokenizers.classes import TokenizerClass
from spanwise.prompts.tokenizers.sentencepiece_model import read_fairseq_pieces, read_sentencepiece
from spanwise.prompts.tokenizers.settings import content
from spanwise.utils import checks
from spanwise.utils.files import read_json, read_text
from spanwise.utils.logs import logger


def _byte_level(path: Path, settings: dict[str, Any], kind: TokenizerClass) -> Any:
    ids = read_json(path)
    if not all(isinstance(id, int) for id in ids.values()):
        raise ValueError("an id is not an integer")
    backend = tokenizers.Tokenizer(models.BPE(ids, _merges(path.with_name("merges.txt"), ids)))
    backend.pre_tokenizer, backend.decoder = kind.pre_tokenizer(), decoders.ByteLevel()
    if kind.nfc:
        backend.normalizer = normalizers.NFC()
    return backend


def _merges(path: Path, ids: dict[str, int]) -> list[Any]:
    merges = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (pair := tuple(line.split())) or line.startswith("#version"):
            continue
        if len(pair) != 2 or not {*pair, "".join(pair)} <= ids.keys():
            raise CheckpointError(
                f"Line {number} of {path} is {checks.quoted(line)}, and not a merge of two tokens of vocab.json: "
                "repair it, or download both again."
            )
        merges.append(pair)
    # Only single bytes and special tokens are made by no merge.
    if (unmade := sum(len(token) > 1 for token in ids) - len(merges)) > len(ids) // 10:
        logger.warning("%s may be cut off: at least %d tokens of vocab.json have no merge in it.", path, unmade)
    return merges


def _word_pieces(path: Path, settings: dict[str, Any], kind: TokenizerClass) -> Any:
    lines = read_text(path).rstrip("\n").split("\n")  # a piece may be any other line break, such as U+2028
    ids = {line.rstrip(" \t\r"): id for id, line in enumerate(lines)}
    if (unknown := content(settings.get("unk_token") or kind.tokens["unk_token"])) not in ids:
        raise ValueError(f"it lacks the unk_token {checks.quoted(unknown)}")
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def _sentence_pieces(path: Path, settings: dict[str, Any], kind: TokenizerClass) -> Any:
    settings.setdefault("add_bos_token", True)
    added = {id: content(token) for id, token in settings["added_tokens_decoder"].items()}
    return read_sentencepiece(path, settings, added)


def _fairseq_pieces(path: Path, settings: dict[str, Any], kind: TokenizerClass) -> Any:
    return read_fairseq_pieces(path)


READERS = {
    classes.WORDPIECE_FILE: _word_pieces,
    classes.SENTENCEPIECE_FILE: _sentence_pieces,
    classes.BYTE_LEVEL_FILE: _byte_level,
    classes.FAIRSEQ_FILE: _fairseq_pieces,
}
"""The reader of each vocabulary file, by its name."""
