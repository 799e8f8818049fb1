"""Builds a tokenizer from whichever files a checkpoint has."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from spanwise.core.errors import CheckpointError
from spanwise.core.files import read_text

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}


def load_backend(folder: Path, config: dict[str, Any], model_type: str, lower_case: bool) -> Any:
    readers = {"tokenizer.json": _saved, "vocab.txt": _word_pieces}
    if model_type == "roberta":
        readers["vocab.json"] = _roberta_bytes
    if (name := next((name for name in readers if (folder / name).exists()), None)) is None:
        raise CheckpointError(
            f"{folder} has no {' or '.join(readers)}: name a tokenizer with tokenizer=..., "
            "or pass skip_tokenizer_init=True and send token ids or embeddings."
        )
    try:
        backend = readers[name](folder / name, config)
    except Exception as error:  # the library has no error class of its own
        raise CheckpointError(f"{folder / name} is cut off or damaged ({error}): download it again.") from error
    backend.no_truncation()
    backend.no_padding()
    if lower_case:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return backend


def _saved(path: Path, config: dict[str, Any]) -> Any:
    backend = tokenizers.Tokenizer.from_str(read_text(path))
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and getattr(backend.model, "byte_fallback", False):
        # Older files add a space after every special token. As in Transformers, the settings decide.
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return backend


def _word_pieces(path: Path, config: dict[str, Any]) -> Any:
    vocabulary = {piece: index for index, piece in enumerate(read_text(path).removesuffix("\n").split("\n"))}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"]))
    backend.add_special_tokens([name for name in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if name in vocabulary])
    return backend


def _roberta_bytes(path: Path, config: dict[str, Any]) -> Any:
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", tokenizers.AddedToken("<mask>", lstrip=True)])
    vocabulary = backend.get_vocab()
    backend.post_processor = processors.RobertaProcessing(("</s>", vocabulary["</s>"]), ("<s>", vocabulary["<s>"]))
    return backend
