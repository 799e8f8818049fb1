"""Reads a YAML config file, and turns its entries into the command-line flags of the same names."""

import argparse
import json
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from spanwise.core.errors import InvalidInputError
from spanwise.utils.files import read_text


class _Loader(yaml.SafeLoader):
    """Follows YAML 1.2 where PyYAML does not: 1e-5 is a number, and a key may not be repeated."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).replace("_", "-")) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given again on line {key.start_mark.line + 1}.")
            seen.add(name)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # no option is a date


class Section(NamedTuple):
    """A mapping of options, as parsed in two ways."""

    texts: dict[str, Any]
    """With every value as text, so that a key of 007 or "no" stays as typed."""
    values: dict[str, Any]


def read_flags(path: Path, parser: argparse.ArgumentParser) -> list[str]:
    """The flags that the file stands for. `parser` tells which options are on/off switches."""
    return _flags(_read(path), path, parser)


def read_flags_and_models(path: Path, parser: argparse.ArgumentParser) -> tuple[list[str], list[list[str]]]:
    """The flags of the file's top level, and those of each entry in its list of `models`."""
    top = _read(path)
    if "models" not in top.texts:
        return _flags(top, path, parser), []
    texts, values, entries = top.texts.pop("models"), top.values["models"], []
    if not isinstance(texts, list) or not texts:
        raise InvalidInputError(f"models in {path} must be a list, as in `models: [one, another]`.", "config")
    for number, (text, value) in enumerate(zip(texts, values, strict=True), 1):
        entry = Section(text, value) if isinstance(text, dict) else Section({"model": text}, {"model": value})
        if entry.values.get("model") is None or not isinstance(entry.texts["model"], str):
            message = f"Entry {number} of models in {path} does not name one model: begin it with `- model: NAME`."
            raise InvalidInputError(message, "config")
        entries.append(_flags(entry, path, parser))
    return _flags(top, path, parser), entries


def _read(path: Path) -> Section:
    source = read_text(path)
    try:
        entries = yaml.load(source, yaml.BaseLoader) or {}
        typed = yaml.load(source, _Loader) or {}
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InvalidInputError(f"{path} is not valid YAML: {reason}", "config") from None
    if not isinstance(entries, dict):
        raise InvalidInputError(f"{path} must map option names to values, as in `port: 8000`.", "config")
    return Section(entries, typed)


def _flags(section: Section, path: Path, parser: argparse.ArgumentParser) -> list[str]:
    switches = {action.dest for action in parser._actions if isinstance(action, argparse.BooleanOptionalAction)}
    flags = []
    for name, text in section.texts.items():
        flag, value = name.replace("_", "-"), section.values.get(name)
        if flag == "api-key" and value in (None, []):  # an unfilled template would leave the server open
            raise InvalidInputError(f"{name} in {path} is empty: give a key, or remove the line.", "api_key")
        if flag.replace("-", "_").removeprefix("no_") in switches and isinstance(value, bool):
            flags.append(f"--{'' if value != flag.startswith('no-') else 'no-'}{flag.removeprefix('no-')}")
        elif isinstance(value, dict):
            flags.append(f"--{flag}={json.dumps(value, default=str)}")
        elif value is not None:
            items = text if isinstance(text, list) else [text]
            flags += [f"--{flag}={json.dumps(item) if isinstance(item, dict) else item}" for item in items]
    return flags
