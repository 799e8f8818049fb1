"""Builds a tokenizer, with its chat templates, from a GGUF file's metadata."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.prompts.chat.template import Templates
from spanwise.prompts.tokenizers.added_tokens import set_bos_eos_processor, set_cls_sep_processor
from spanwise.prompts.tokenizers.gguf_vocabulary import ADDED, PREFIX, Vocabulary
from spanwise.prompts.tokenizers.merges import merges_by_score
from spanwise.prompts.tokenizers.sentencepiece_model import (
    CONTROL,
    NEVER,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    space_decoder,
    space_normalizer,
)
from spanwise.prompts.tokenizers.splitting import SPLITTINGS
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.utils import checks

TEMPLATE = "tokenizer.chat_template"
ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unknown": "unk",
    "padding": "pad",
    "seperator": "sep",
    "cls": "cls",
    "mask": "mask",
}
"""From the file's names of special tokens, one of them so spelt, to those of Transformers."""
ENCODER_FRAME = (("cls_token", "bos_token"), ("sep_token", "eos_token"))
"""The tokens before and after an encoder's text, each under either name."""
KEEP_SPACE_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")


class _Built(NamedTuple):
    """A `tokenizers.Tokenizer`, and the defaults of its kind."""

    backend: Any
    ids: Mapping[str, int] = {}
    adds_bos: bool = False
    adds_eos: bool = False


class GgufTokenizer(Tokenizer):
    def __init__(self, path: Path, metadata: Mapping[str, Any], chat_template: str | None = None) -> None:
        try:
            vocabulary = Vocabulary(metadata)
            backend, config = _load(vocabulary, metadata.get("general.architecture"))
            templates = chat_template or _templates(metadata)
        except Exception as error:  # the library has no error class of its own
            cause = error if isinstance(error, InvalidInputError) else f"it is damaged: {checks.quoted(str(error))}."
            raise CheckpointError(
                f"The tokenizer in {path} cannot be used: {cause} Name another with tokenizer=..., "
                "or pass skip_tokenizer_init=True and send token ids or embeddings."
            ) from error
        self._ordinary_size = vocabulary.size
        while self._ordinary_size and vocabulary.kinds[self._ordinary_size - 1] in ADDED:
            self._ordinary_size -= 1
        self._adopt(path, backend, config, templates)

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary, without the added tokens at its end."""
        return self._ordinary_size


def _load(vocabulary: Vocabulary, architecture: Any) -> tuple[Any, dict[str, Any]]:
    """The backend, and the special tokens as tokenizer_config.json names them."""
    kind = checks.choice(f"{PREFIX}model", vocabulary.get("model"), KINDS)
    if not vocabulary.size:
        raise checks.invalid(f"{PREFIX}tokens", "a list of strings", vocabulary.get("tokens"))
    backend, defaults, adds_bos, adds_eos = KINDS[kind](vocabulary)
    _add_tokens(backend, vocabulary, strips=architecture == "phi3" and kind == "llama")
    ids = {name: vocabulary.id_of(role, defaults.get(role)) for role, name in ROLES.items()}
    config = {f"{name}_token": backend.id_to_token(id) for name, id in ids.items() if id is not None}
    if architecture in ("bert", "modern-bert") or kind == "bert":
        first, last = (config.get(own) or config[other] for own, other in ENCODER_FRAME)
        set_cls_sep_processor(backend, "bert" if kind == "bert" or architecture != "bert" else "roberta", first, last)
    else:
        adds = {f"add_{end}_token": own for end, own in (("bos", adds_bos), ("eos", adds_eos))}
        adds = {name: vocabulary.get(name, own) for name, own in adds.items()}
        if architecture == "gemma4":  # it needs one, and its first files say otherwise
            adds["add_bos_token"] = True
        set_bos_eos_processor(backend, config | adds)
    return backend, config


def _add_tokens(backend: Any, vocabulary: Vocabulary, strips: bool) -> None:
    """Adds the tokens that are matched whole. With `strips` they take in the space after them, as Phi-3's do."""
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                text,
                normalized=False,
                special=vocabulary.kinds[id] != USER_DEFINED,
                lstrip=text in ("<mask>", "[MASK]") and id == vocabulary.id_of("mask"),
                rstrip=strips and text not in KEEP_SPACE_IN_PHI3,
            )
            for id in vocabulary.added
            if (text := backend.id_to_token(id))
        ]
    )


def _ids(tokens: list[str]) -> dict[str, int]:
    if len(ids := dict(zip(tokens, range(len(tokens)), strict=True))) != len(tokens):
        twice = next(token for id, token in enumerate(tokens) if ids[token] != id)
        raise InvalidInputError(f"{PREFIX}tokens has {checks.quoted(twice)} twice.")
    return ids


def _merges(vocabulary: Vocabulary) -> list[Any]:
    return [merge.partition(" ")[::2] for merge in vocabulary.items("merges", str)]


def _declared_steps(vocabulary: Vocabulary, nfc: bool = False) -> list[Any]:
    """The normalizers that the file asks for. `nfc` is the default for that one."""
    steps = {"nfc": normalizers.NFC, "lowercase": normalizers.Lowercase, "strip_accents": normalizers.StripAccents}
    return [step() for name, step in steps.items() if vocabulary.get(f"normalizer.{name}", nfc and name == "nfc")]


def _byte_level(vocabulary: Vocabulary) -> _Built:
    splitting = SPLITTINGS[checks.choice(f"{PREFIX}pre, the splitting pattern,", vocabulary.get("pre"), SPLITTINGS)]
    checks.choice(f"{PREFIX}add_space_prefix", vocabulary.get("add_space_prefix", False), [False])
    ids = _ids(vocabulary.tokens[: vocabulary.size])
    backend = tokenizers.Tokenizer(models.BPE(ids, _merges(vocabulary), ignore_merges=splitting.whole_words))
    if steps := _declared_steps(vocabulary, splitting.nfc):
        backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer, backend.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return _Built(backend, adds_bos=splitting.adds_bos)


def _spaced(model: Any, vocabulary: Vocabulary, has_prefix: bool, trims: bool = False) -> Any:
    """A backend that spells spaces as SentencePiece does."""
    backend, name = tokenizers.Tokenizer(model), "metaspace.prepend_scheme"
    has_prefix = bool(vocabulary.get("add_space_prefix", has_prefix))
    scheme = checks.choice(PREFIX + name, vocabulary.get(name, "always"), ("always", "first", "never"))
    table = bytes(byte & 0xFF for byte in vocabulary.items("precompiled_charsmap", int, []))
    trims = bool(vocabulary.get("remove_extra_whitespaces", trims))
    spaces = space_normalizer(table, trims, has_prefix and scheme == "always")
    backend.normalizer = normalizers.Sequence([*_declared_steps(vocabulary), spaces])
    if has_prefix and scheme == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = space_decoder(has_prefix and scheme != "never")
    return backend


def _spaced_bpe(vocabulary: Vocabulary, merges: list[Any], has_prefix: bool) -> Any:
    tokens = vocabulary.tokens[: vocabulary.size]
    unknown = tokens[vocabulary.id_of("unknown", _first(vocabulary, UNKNOWN)) or 0]
    model = models.BPE(_ids(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    return _spaced(model, vocabulary, has_prefix)


def _first(vocabulary: Vocabulary, kind: int) -> int | None:
    return next((id for id in vocabulary.added if vocabulary.kinds[id] == kind), None)


def _scored_bpe(vocabulary: Vocabulary) -> _Built:
    scores = vocabulary.scores()
    if len(set(scores)) == 1:  # it was converted from merges, whose order the ids keep
        scores = [-id for id in range(len(scores))]
    pieces = zip(vocabulary.tokens, scores, vocabulary.kinds, strict=True)
    merges = merges_by_score({text: score for text, score, kind in pieces if kind == NORMAL})
    return _Built(_spaced_bpe(vocabulary, merges, True), {"unknown": 0, "bos": 1, "eos": 2}, adds_bos=True)


def _merged_bpe(vocabulary: Vocabulary) -> _Built:
    return _Built(_spaced_bpe(vocabulary, _merges(vocabulary), False), adds_bos=True)


def _unigram(vocabulary: Vocabulary) -> _Built:
    _ids(tokens := vocabulary.tokens[: vocabulary.size])
    pieces = zip(tokens, vocabulary.scores(), vocabulary.kinds, strict=False)
    scores = [(text, float(score) if kind == NORMAL else NEVER) for text, score, kind in pieces]
    model = models.Unigram(scores, vocabulary.id_of("unknown", _first(vocabulary, UNKNOWN)), "<0x80>" in tokens)
    return _Built(_spaced(model, vocabulary, has_prefix=False), {"eos": 1}, adds_eos=True)


def _word_pieces(vocabulary: Vocabulary) -> _Built:
    """Builds BERT's tokenizer. The file marks the pieces that start a word, where WordPiece marks the others."""
    pieces = zip(vocabulary.tokens[: vocabulary.size], vocabulary.kinds, strict=False)
    tokens = [text if kind == CONTROL else text[1:] if text[:1] == SPACE else f"##{text}" for text, kind in pieces]
    ids = _ids(tokens)
    usual = {"unknown": "[UNK]", "cls": "[CLS]", "seperator": "[SEP]", "padding": "[PAD]", "mask": "[MASK]"}
    defaults = {role: ids[text] for role, text in usual.items() if text in ids}
    unknown = tokens[vocabulary.id_of("unknown", defaults.get("unknown")) or 0]
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    lower_case = bool(vocabulary.get("normalizer.lowercase", True))
    strip_accents = bool(vocabulary.get("normalizer.strip_accents", lower_case))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lower_case, strip_accents=strip_accents)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return _Built(backend, defaults)


KINDS: dict[str, Callable[[Vocabulary], _Built]] = {
    "gpt2": _byte_level,
    "llama": _scored_bpe,
    "gemma4": _merged_bpe,
    "t5": _unigram,
    "bert": _word_pieces,
}
"""The builder for each value of `tokenizer.ggml.model`."""


def _templates(metadata: Mapping[str, Any]) -> Templates:
    named = {
        key.removeprefix(TEMPLATE)[1:] or "default": checks.text(checks.quoted(key), source)
        for key, source in metadata.items()
        if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")
    }
    return named if named.keys() - {"default"} else named.get("default")
