"""Turns declared options into command-line flags, and parsed flags back into keywords."""

import argparse
import functools
import json
import re
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.utils.declarations import Option, options_of

EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
MAX_SHOWN_BOUND = 2**32  # a larger bound only keeps a value within a machine type, so --help leaves it out


def integer(text: str) -> int:
    """Parses an integer flag. It also takes 8k for 8,000 and 8K for 8,192, likewise m and g, and auto for -1."""
    if text == "auto":
        return -1
    return int(float(text[:-1]) * SUFFIXES[text[-1]]) if text[-1:] in SUFFIXES else int(text)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        if text.lstrip().startswith(("{", "[")) and text != "[ngram]":
            raise
        return text


def json_object(text: str) -> Any:
    """Parses a JSON flag, or vLLM's older form `image=4,video=0`."""
    if re.fullmatch(r"\w+=\d+(,\w+=\d+)*", text):
        return {name: int(count) for name, count in (pair.split("=") for pair in text.split(","))}
    return json.loads(text)


_PARSERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    int: (integer, "N"),
    float: (float, "X"),
    str: (str, "TEXT"),
    Path: (Path, "FILE"),
    Any: (json_or_text, "JSON"),
}
"""For each type of option, its parser and the placeholder in --help. Any other type is parsed as JSON."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser, title: str, options: Iterable[Option], **syntax: Mapping[str, Any]
) -> None:
    """Adds a group with a flag for each option. A flag that is not given is absent from the parsed namespace.

    `syntax` maps an option's name to keywords of `add_argument`, which replace those that its type implies.
    A short flag that the command already has keeps its meaning.
    """
    group = parser.add_argument_group(title)
    for option in options:
        if option.has_flag:
            names = [flag_of(option.name), *filter(None, [option.short_flag])]
            names = [name for name in names if name.startswith("--") or name not in parser._option_string_actions]
            shown = describe(option).replace("%", "%%") if option.help else argparse.SUPPRESS
            settings = syntax.get(option.name) or _syntax(option)
            group.add_argument(*names, default=argparse.SUPPRESS, help=shown, **settings)


def _syntax(option: Option) -> dict[str, Any]:
    first = option.classes[0]
    if first is bool:
        return {"action": argparse.BooleanOptionalAction}
    if list in option.classes:
        return {"action": "extend", "nargs": "+" if first is list else 1, "metavar": "TEXT"}
    parse, placeholder = _PARSERS.get(first, (json_object, "JSON"))
    syntax = {"type": _or_none(parse) if types.NoneType in option.classes else parse, "metavar": placeholder}
    return syntax | ({"nargs": "?", "const": True} if bool in option.classes else {})


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """As in vLLM, "None" and "" leave an optional flag unset."""

    @functools.wraps(parse, updated=())  # argparse's error names the parser
    def optional(text: str) -> Any:
        return None if text in ("None", "") else parse(text)

    return optional


def describe(option: Option) -> str:
    """An option's line in --help: its help, then its choices or bounds, and its default."""
    limits = {"at least": option.low, "above": option.above, "at most": option.high}
    notes = [
        f"{words} {_shown(limit)}"
        for words, limit in limits.items()
        if limit is not None and abs(limit) <= MAX_SHOWN_BOUND
    ]
    if option.choices and bool not in option.classes:
        notes = ["one of " + ", ".join(option.choices)]
    parts = [" and ".join(notes)] if notes else []
    if option.default or type(option.default) in (int, float):
        parts.append(f"default: {_shown(option.default)}")
    return f"{option.help} ({'; '.join(parts)})" if parts else f"{option.help}"


def _shown(value: Any) -> str:
    """A value as one would type it."""
    if value is True:
        return "on"
    if isinstance(value, list):
        return " ".join(value)
    if isinstance(value, int) and value > 0 and value % SUFFIXES["M"] == 0:
        return f"{value // SUFFIXES['M']}M"
    return f"{value:g}" if isinstance(value, float) else str(value)


def add_engine_flags(parser: argparse.ArgumentParser, exclude: Collection[str] = (), several: bool = False) -> None:
    """Adds the options of `EngineArgs`. The model may be the first positional argument, or be given as --model.

    If the command takes `several` models, those after the first are `more_models`.
    """
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="a Hub name, a folder or a GGUF file")
    if several:
        parser.add_argument("more_models", nargs="*", metavar="MODEL ...", help="more models for the same port")
    parser.add_argument("-m", "--model", help="the same, as a flag")
    options = [option for name, option in options_of(EngineArgs).items() if name != "model" and name not in exclude]
    add_flags(parser, "engine (every keyword of LLM is a flag)", options)


def add_vllm_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds, unlisted, those of vLLM's other engine options that the parser does not have yet."""
    from spanwise.compat.options import OPTIONS

    others = OPTIONS.keys() - {action.dest for action in parser._actions}
    add_flags(parser, "vLLM's engine", [option for name, option in OPTIONS.items() if name in others])
    parser.set_defaults(vllm_options=others)


def given(parsed: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """The values of those of these options that were given."""
    return {name: value for name, value in vars(parsed).items() if name in names}


def engine_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `EngineArgs` that were given, with the model."""
    models = {parsed.named_model, parsed.model} - {None}
    if len(models) != 1:
        raise InvalidInputError(f"Name one model, such as {EXAMPLE_MODEL}.", "model")
    return given(parsed, {*options_of(EngineArgs), *getattr(parsed, "vllm_options", ())}) | {"model": models.pop()}
