"""Builds a tokenizer from whichever files a checkpoint has."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from spanwise.core.errors import CheckpointError
from spanwise.prompts.tokenizers import added_tokens, classes
from spanwise.prompts.tokenizers.classes import TokenizerClass
from spanwise.prompts.tokenizers.sentencepiece_model import space_decoder
from spanwise.prompts.tokenizers.settings import named_tokens
from spanwise.prompts.tokenizers.splitting import SPLITTINGS
from spanwise.prompts.tokenizers.vocabularies import READERS
from spanwise.utils import checks
from spanwise.utils.files import read_json, read_text

TOKENIZER_JSON = "tokenizer.json"
UNREAD_FILES = ("tekken.json", "tiktoken.model", "spiece.model")
"""Vocabularies that only Transformers can convert."""
BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
TEKKEN_SIZE = 100_000
"""Mistral's vocabularies above this size are byte-level, and were published with a wrong pattern."""

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}


def load_backend(folder: Path, settings: dict[str, Any], model_type: str, lower_case: bool) -> Any:
    """Loads a `tokenizers.Tokenizer`, and adds to `settings` what they left to its class and its files."""
    config = read_json(folder / "config.json")
    config["model_type"] = model_type = str(config.get("model_type") or model_type)
    path, kind = _source(folder, classes.class_name(settings, config), model_type)
    backend = _read(path, settings, kind)
    _take_defaults(backend, settings, kind)
    _apply_text_settings(backend, settings, kind, path.name)
    is_mistral = model_type in ("mistral", "ministral") and backend.get_vocab_size(False) > TEKKEN_SIZE
    if settings.get("fix_mistral_regex") and is_mistral:
        backend.pre_tokenizer = SPLITTINGS["tekken"].pre_tokenizer()
    if path.name == TOKENIZER_JSON and kind is not classes.PLAIN:
        backend = added_tokens.without_replaced(backend, settings)
    added_tokens.add_tokens(backend, settings, kind is not classes.PLAIN, path.name == classes.SENTENCEPIECE_FILE)
    _set_post_processor(backend, settings, kind, path)
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    backend.no_truncation()
    backend.no_padding()
    if lower_case:
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return backend


def _source(folder: Path, name: str, model_type: str) -> tuple[Path, TokenizerClass]:
    """The file to build the tokenizer from, and the class to read it as."""
    kind = classes.CLASSES.get(name, classes.PLAIN)
    if (folder / TOKENIZER_JSON).exists():
        return folder / TOKENIZER_JSON, classes.PLAIN if model_type in classes.TRUSTS_TOKENIZER_JSON else kind
    by_type = classes.CLASSES.get(classes.DEFAULT_CLASSES.get(model_type, ""), classes.PLAIN)
    if name not in classes.WORD_SEGMENTERS:
        for each in (kind, by_type, classes.BERT):
            if each.vocabulary_file and (folder / each.vocabulary_file).exists():
                return folder / each.vocabulary_file, each
        if (folder / classes.SENTENCEPIECE_FILE).exists():
            return folder / classes.SENTENCEPIECE_FILE, classes.PLAIN
    problem = f"has no {' or '.join((TOKENIZER_JSON, *READERS))}: name a tokenizer with tokenizer=..."
    if found := [file for file in (*READERS, *UNREAD_FILES) if (folder / file).exists()]:
        problem = (
            f"has no {TOKENIZER_JSON}, and its {found[0]} cannot be read with the tokenizer_class "
            f"{checks.quoted(name)}: save a {TOKENIZER_JSON} there with Transformers, "
            "name another tokenizer with tokenizer=..."
        )
    raise CheckpointError(f"{folder} {problem}, or pass skip_tokenizer_init=True and send token ids or embeddings.")


def _read(path: Path, settings: dict[str, Any], kind: TokenizerClass) -> Any:
    try:
        if path.name == TOKENIZER_JSON:
            return tokenizers.Tokenizer.from_str(read_text(path))
        return READERS[path.name](path, settings, kind)
    except CheckpointError:
        raise
    except ImportError as error:
        raise CheckpointError(f"{path} cannot be read ({error}): pip install sentencepiece protobuf.") from error
    except Exception as error:  # the library has no error class of its own
        raise CheckpointError(f"{path} is cut off or damaged ({error}): download it again.") from error


def _take_defaults(backend: Any, settings: dict[str, Any], kind: TokenizerClass) -> None:
    """Fills in the settings that the class or tokenizer.json implies. A default never enlarges the vocabulary."""
    tokens = ({"pad_token": backend.padding["pad_token"]} if backend.padding else {}) | dict(kind.tokens)
    for name, token in tokens.items():
        if backend.token_to_id(token) is not None:
            settings.setdefault(name, token)
    if backend.truncation:
        settings.setdefault("truncation_side", backend.truncation["direction"])


def _apply_text_settings(backend: Any, settings: dict[str, Any], kind: TokenizerClass, file: str) -> None:
    """Applies the settings about case and spaces that the class takes. They overrule tokenizer.json."""
    if kind.vocabulary_file == classes.WORDPIECE_FILE and isinstance(backend.normalizer, normalizers.BertNormalizer):
        for name, own in BERT_SETTINGS.items():
            if settings.get(name) is not None:
                setattr(backend.normalizer, own, bool(settings[name]))
    has_prefix = settings.get("add_prefix_space")
    if kind is classes.LLAMA:
        if getattr(backend.model, "byte_fallback", False) and (file == TOKENIZER_JSON or backend.pre_tokenizer is None):
            _space_as_llama(backend, has_prefix is not False, bool(settings.get("legacy")))
    elif has_prefix is not None and kind.vocabulary_file in (classes.BYTE_LEVEL_FILE, classes.FAIRSEQ_FILE):
        _set_prefix_space(backend, bool(has_prefix))


def _space_as_llama(backend: Any, has_prefix: bool, legacy: bool) -> None:
    """Older files add a space after every special token. As in Transformers, the settings decide."""
    scheme = "never" if not has_prefix else "always" if legacy else "first"
    backend.normalizer, backend.decoder = None, space_decoder(has_prefix)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _set_prefix_space(backend: Any, has_prefix: bool) -> None:
    whole = backend.pre_tokenizer
    steps: Any = whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]
    for step in (*steps, backend.decoder):
        if isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = has_prefix
        elif isinstance(step, pre_tokenizers.Metaspace | decoders.Metaspace):
            step.prepend_scheme = "always" if has_prefix else "never"


def _set_post_processor(backend: Any, settings: dict[str, Any], kind: TokenizerClass, path: Path) -> None:
    """Sets the tokens around a text. As in Transformers, `add_bos_token` does not overrule tokenizer.json."""
    named = named_tokens(settings)
    if kind.frame and {"cls_token", "sep_token"} <= named.keys():
        added_tokens.set_cls_sep_processor(backend, kind.frame, named["cls_token"], named["sep_token"])
    elif kind.frame and path.name != TOKENIZER_JSON:
        raise CheckpointError(
            f"{path} lacks {kind.tokens['cls_token']} or {kind.tokens['sep_token']}: name the tokens that go around "
            "a text as cls_token and sep_token in tokenizer_config.json, or download it again."
        )
    elif path.name != TOKENIZER_JSON:
        added_tokens.set_bos_eos_processor(backend, settings)
