"""Gives a `tokenizers.Tokenizer` the added and special tokens that its settings list."""

import json
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from spanwise.prompts.tokenizers.settings import TOKEN_FLAGS, content, named_tokens
from spanwise.utils import checks
from spanwise.utils.logs import logger


def add_tokens(backend: Any, settings: dict[str, Any], overrule: bool, verbatim: bool = False) -> None:
    """Adds the listed tokens in the order of their ids, and then any special token that is still missing.

    With `overrule`, a named token becomes special even if the backend has it as an ordinary added one. With `verbatim`,
    no token is matched in normalised text, where SentencePiece has put a space before it.
    """
    own = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = {id: _added(token, verbatim) for id, token in sorted(settings["added_tokens_decoder"].items())}
    wanted = own | {token.content: token for token in listed.values()}
    named = named_tokens(settings)
    for token in (*(settings[name] for name in named), *settings["extra_special_tokens"]):
        wanted.setdefault(content(token), _added(token, verbatim, special=True))
    for text in named.values():
        if overrule or wanted[text] != own.get(text):
            wanted[text] = AddedToken(**wanted[text].__getstate__() | {"special": True})
    if changed := [token for text, token in wanted.items() if token != own.get(text)]:
        backend.add_tokens(changed)
    if moved := [(id, token.content) for id, token in listed.items() if backend.token_to_id(token.content) != id]:
        id, text = moved[0]
        message = "The added token %s is listed with the id %d, which it cannot have. As in Transformers, it gets %s."
        logger.warning(message, checks.quoted(text), id, backend.token_to_id(text))


def without_replaced(backend: Any, settings: dict[str, Any]) -> Any:
    """The backend, ready for the settings to rename an added token or to make a special one ordinary.

    The library can do neither, so then all its added tokens move to the settings, to be added anew.
    """
    own, listed = backend.get_added_tokens_decoder(), settings["added_tokens_decoder"]
    pairs = ((own[id], _added(listed[id], verbatim=False)) for id in own.keys() & listed.keys())
    if all((old.content, old.special) == (new.content, new.special) for old, new in pairs):
        return backend
    settings["added_tokens_decoder"] = {id: token.__getstate__() for id, token in own.items()} | listed
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))


def _added(token: Any, verbatim: bool, **forced: bool) -> Any:
    given = token if isinstance(token, dict) else {}
    flags = {flag: bool(given[flag]) for flag in TOKEN_FLAGS if given.get(flag) is not None} | forced
    normalized = not verbatim and flags.get("normalized", not flags.get("special"))
    return AddedToken(content(token), **flags | {"normalized": normalized})


def set_bos_eos_processor(backend: Any, settings: dict[str, Any]) -> None:
    """Sets a post-processor that adds the BOS and the EOS, if `add_bos_token` and `add_eos_token` ask for them."""
    named = named_tokens(settings)
    ends = {end: named[end] for end in ("bos_token", "eos_token") if end in named and settings.get(f"add_{end}")}
    first, second = (
        [f"{part}:{segment}" for part in ("bos_token", text, "eos_token") if part == text or part in ends]
        for segment, text in enumerate(("$A", "$B"))
    )
    tokens = [{"id": end, "ids": [backend.token_to_id(token)], "tokens": [token]} for end, token in ends.items()]
    backend.post_processor = processors.TemplateProcessing(first, first + second, tokens)


def set_cls_sep_processor(backend: Any, style: str, first: str, last: str) -> None:
    """Sets a post-processor that puts `first` and `last` around each text. `style` is "bert" or "roberta"."""
    framing = processors.BertProcessing if style == "bert" else processors.RobertaProcessing
    backend.post_processor = framing((last, backend.token_to_id(last)), (first, backend.token_to_id(first)))
