"""Finds the source of the chat template to use."""

import os
from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.utils.files import read_json, read_text

NO_TEMPLATE = "This model has no chat template: pass one as chat_template, or send a plain prompt."

Templates = str | dict[str, str] | None
"""A checkpoint's chat template, or several of them by name."""


def saved_templates(folder: Path, tokenizer_config: dict[str, Any]) -> Templates:
    """The templates in a folder, from the first place that has a default one, in Transformers' order.

    The processor's files come first for a model that has a processor, and last for any other.
    """
    files = {path.stem: read_text(path) for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (path := folder / "chat_template.jinja").exists():
        files = {"default": read_text(path)} | files
    own = [files, _by_name(folder / "tokenizer_config.json", tokenizer_config)]
    paths = folder / "processor_config.json", folder / "chat_template.json"
    processors = [_by_name(path, read_json(path)) for path in paths]
    found: dict[str, str] = {}
    for named in processors + own if read_json(folder / "config.json").get("vision_config") else own + processors:
        found = named | found
        if "default" in found:
            break
    return found["default"] if found.keys() == {"default"} else found or None


def _by_name(path: Path, config: dict[str, Any]) -> dict[str, str]:
    """The templates under `chat_template` in a JSON file."""
    saved = config.get("chat_template") or {}
    if isinstance(saved, list) and all(isinstance(entry, dict) for entry in saved):
        saved = {str(entry.get("name")): entry.get("template") for entry in saved}
    named = saved if isinstance(saved, dict) else {"default": saved}
    if not all(isinstance(source, str) for source in named.values()):
        raise CheckpointError(
            f"chat_template in {path} must be a template's text, or a list of objects with a name and a template: "
            "repair it, or download it again."
        )
    return named


def template_source(file_or_source: str | None) -> str | None:
    """Resolves the `chat_template` option, which is a file's path or the template's own text."""
    if file_or_source is None or any(mark in file_or_source for mark in "{\n"):
        return file_or_source
    if not os.path.isfile(file_or_source):
        message = f"chat_template {file_or_source!r} is neither a file nor a template: check the path."
        raise InvalidInputError(message, "chat_template")
    if not (source := read_text(Path(file_or_source))).strip():
        message = f"chat_template {file_or_source!r} is an empty file: write the template in it, or leave it out."
        raise InvalidInputError(message, "chat_template")
    return source


def chosen_source(saved: Templates, requested: str | None, with_tools: bool) -> str:
    """The source of the requested template, or else of the default one. It is empty if there is none."""
    named = saved if isinstance(saved, dict) else {"default": saved or ""}
    name = requested or ("tool_use" if with_tools and "tool_use" in named else "default")
    return named.get(name, requested or "")


def check_ending(add_generation_prompt: bool, continue_final_message: bool) -> None:
    if add_generation_prompt and continue_final_message:
        message = "continue_final_message and add_generation_prompt are both true: set one to false."
        raise InvalidInputError(message, "continue_final_message")
