"""Builds a tokenizer from whichever files a checkpoint has."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from spanwise.core.errors import CheckpointError
from spanwise.prompts.tokenizers.sentencepiece_model import read_sentencepiece
from spanwise.utils.files import read_json, read_text

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}


def load_backend(folder: Path, config: dict[str, Any], model_type: str, lower_case: bool) -> Any:
    """Loads a `tokenizers.Tokenizer`, and adds to `config` the special tokens that it left at their defaults."""
    readers = {"tokenizer.json": _saved, "vocab.txt": _word_pieces, "tokenizer.model": _sentence_pieces}
    if model_type == "roberta":
        readers["vocab.json"] = _roberta_bytes
    elif (config.get("tokenizer_class") or model_type) in ("gpt2", "GPT2Tokenizer", "GPT2TokenizerFast"):
        readers["vocab.json"] = _gpt2_bytes
        config.update(dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") | config)
    if (name := next((name for name in readers if (folder / name).exists()), None)) is None:
        raise CheckpointError(
            f"{folder} has no {' or '.join(readers)}: name a tokenizer with tokenizer=..., "
            "or pass skip_tokenizer_init=True and send token ids or embeddings."
        )
    try:
        backend = readers[name](folder / name, config)
    except ImportError as error:
        raise CheckpointError(
            f"{folder / name} cannot be read ({error}): pip install sentencepiece protobuf."
        ) from error
    except Exception as error:  # the library has no error class of its own
        raise CheckpointError(f"{folder / name} is cut off or damaged ({error}): download it again.") from error
    backend.no_truncation()
    backend.no_padding()
    if lower_case:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return backend


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """The text of each special token that a tokenizer's config names, such as "eos_token"."""
    return {name: _content(token) for name in SPECIAL_TOKENS if (token := config.get(name))}


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _saved(path: Path, config: dict[str, Any]) -> Any:
    return _spaced_as_configured(tokenizers.Tokenizer.from_str(read_text(path)), config)


def _sentence_pieces(path: Path, config: dict[str, Any]) -> Any:
    added = _added_tokens(path.parent, config)
    backend = read_sentencepiece(path, config, {id: token.content for id, token in added.items()})
    if backend.pre_tokenizer is None:
        backend = _spaced_as_configured(backend, config)
    return _completed(backend, {"add_bos_token": True} | config, added)


def _gpt2_bytes(path: Path, config: dict[str, Any]) -> Any:
    return _completed(_byte_level(path, config), config, _added_tokens(path.parent, config))


def _added_tokens(folder: Path, config: dict[str, Any]) -> dict[int, Any]:
    listed = {id: {"content": content} for content, id in read_json(folder / "added_tokens.json").items()}
    listed |= {int(id): token for id, token in (config.get("added_tokens_decoder") or {}).items()}
    flags = ("lstrip", "rstrip", "single_word", "special")
    return {
        id: tokenizers.AddedToken(token["content"], normalized=False, **{key: bool(token.get(key)) for key in flags})
        for id, token in sorted(listed.items())
    }


def _completed(backend: Any, config: dict[str, Any], added: dict[int, Any]) -> Any:
    """Adds what a bare vocabulary file lacks: added tokens, special tokens, and the BOS and EOS around a text."""
    backend.add_tokens(list(added.values()))
    if moved := [token.content for id, token in added.items() if backend.token_to_id(token.content) != id]:
        raise ValueError(f"the added token {moved[0]!r} cannot have the id that is listed for it")
    named, marked = named_tokens(config), {token.content for token in added.values() if token.special}
    specials = [*named.values(), *map(_content, config.get("additional_special_tokens") or ())]
    backend.add_special_tokens([token for token in specials if token not in marked])
    frame_texts(backend, config)
    return backend


def frame_texts(backend: Any, config: dict[str, Any]) -> None:
    """Puts the BOS and the EOS around each text, if `add_bos_token` and `add_eos_token` ask for them."""
    named = named_tokens(config)
    ends = {end: named[end] for end in ("bos_token", "eos_token") if end in named and config.get(f"add_{end}")}
    first, second = (
        [f"{part}:{segment}" for part in ("bos_token", text, "eos_token") if part == text or part in ends]
        for segment, text in enumerate(("$A", "$B"))
    )
    tokens = [{"id": end, "ids": [backend.token_to_id(token)], "tokens": [token]} for end, token in ends.items()]
    backend.post_processor = processors.TemplateProcessing(first, first + second, tokens)


def _spaced_as_configured(backend: Any, config: dict[str, Any]) -> Any:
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


def _byte_level(path: Path, config: dict[str, Any]) -> Any:
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return backend


def _roberta_bytes(path: Path, config: dict[str, Any]) -> Any:
    backend = _byte_level(path, config)
    backend.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", tokenizers.AddedToken("<mask>", lstrip=True)])
    vocabulary = backend.get_vocab()
    backend.post_processor = processors.RobertaProcessing(("</s>", vocabulary["</s>"]), ("<s>", vocabulary["<s>"]))
    return backend
