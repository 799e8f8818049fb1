"""Reads and checks a tokenizer's settings, which lie in tokenizer_config.json and in two older files."""

from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.utils import checks
from spanwise.utils.files import read_json
from spanwise.utils.logs import logger

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
SWITCHES = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens", "fix_mistral_regex"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "clean_up_tokenization_spaces"),
)
NO_LIMIT = int(1e30)
NOT_APPLIED = {
    "sanitize_control_tokens": "a special token's text in a message is read as that token",
    "fast_tokenizer_files": "tokenizer.json is read in their place",
}


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the older files merged in as Transformers merges them.

    Each named token is a key of its own, and `model_specific_special_tokens` lists the names that the model made up.
    `extra_special_tokens` lists the unnamed tokens, and `added_tokens_decoder` has integer keys. A token is its text,
    or a dictionary of its `content` and flags.
    """
    settings = _checked(folder / "tokenizer_config.json")
    if settings.get("added_tokens_decoder") is None:  # which replaced the older files
        older = _checked(folder / "special_tokens_map.json")
        lists = ("extra_special_tokens", "model_specific_special_tokens")
        settings |= older | {name: settings[name] + older[name] for name in lists}
        settings["added_tokens_decoder"] = _older_added_tokens(folder / "added_tokens.json", settings)
    for name in filter(settings.get, NOT_APPLIED):
        logger.warning("%s in the tokenizer_config.json of %s is not applied: %s.", name, folder, NOT_APPLIED[name])
    return settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of each special token that has a name, such as "eos_token" or a model's own "image_token"."""
    own = [name for name in settings if name.endswith("_token")]
    names = (*SPECIAL_TOKENS, *own, *settings.get("model_specific_special_tokens", ()))
    return {name: content(settings[name]) for name in names if _is_token(settings.get(name))}


def content(token: Any) -> str:
    """The text of a token, which is that text or a dictionary with its `content`."""
    return str(token["content"] if isinstance(token, dict) else token)


def _is_token(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str) and value != ""
    flags = (value.get(flag) for flag in TOKEN_FLAGS)
    return isinstance(value.get("content"), str) and all(flag in (None, True, False) for flag in flags)


def _checked(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    try:
        _check_values(settings)
        return settings | _tokens(settings) | _max_length(settings)
    except ValueError as error:
        raise CheckpointError(f"In {path}, {error} Repair the file, or download it again.") from error


def _check_values(settings: dict[str, Any]) -> None:
    for name in SWITCHES:
        checks.choice(name, settings.get(name), (True, False, None))
    checks.choice("truncation_side", settings.get("truncation_side"), ("left", "right", None))
    if not isinstance(settings.get("response_template"), dict | None):
        raise checks.invalid("response_template", "an object", settings["response_template"])
    for name in filter(settings.get, SPECIAL_TOKENS):
        _token(name, settings[name])


def _max_length(settings: dict[str, Any]) -> dict[str, int]:
    if not (saved := settings.get("model_max_length") or settings.get("max_len")):
        return {}
    try:
        return {"model_max_length": int(min(float(saved), NO_LIMIT))}
    except (TypeError, ValueError, OverflowError):
        raise checks.invalid("model_max_length", "a number", saved) from None


def _tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that list tokens, in the one form that `read_settings` gives."""
    named, unnamed = dict[str, Any](), list[Any]()
    for name in filter(settings.get, (*TOKEN_LISTS, "model_specific_special_tokens")):
        if isinstance(listed := settings[name], dict):
            named |= {key: _token(name, token) for key, token in listed.items() if token is not None}
        else:
            unnamed += [_token(name, token) for token in checks.items(name, listed, "tokens") if token]
    found = named | {"extra_special_tokens": unnamed, "model_specific_special_tokens": list(named)}
    if (added := settings.get("added_tokens_decoder")) is not None:
        if not isinstance(added, dict) or not all(map(str.isdecimal, added)):
            raise checks.invalid("added_tokens_decoder", "an object from ids to tokens", added)
        found["added_tokens_decoder"] = {int(id): _token("added_tokens_decoder", token) for id, token in added.items()}
    return found


def _token(field: str, value: Any) -> Any:
    if not _is_token(value):
        raise checks.invalid(field, "a token's text, or an object with its content and true or false flags", value)
    return value


def _older_added_tokens(path: Path, settings: dict[str, Any]) -> dict[int, Any]:
    ids = read_json(path)
    if not all(isinstance(id, int) and id >= 0 for id in ids.values()):
        raise CheckpointError(f"{path} must give each token's id as an integer: repair it, or download it again.")
    specials = {*named_tokens(settings).values(), *map(content, settings["extra_special_tokens"])}
    return {id: {"content": text, "special": text in specials} for text, id in ids.items()}
