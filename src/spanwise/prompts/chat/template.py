"""Finds the source of the chat template to use."""

import os
from pathlib import Path
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.utils.files import read_json, read_text

NO_TEMPLATE = "This model has no chat template: pass one as chat_template, or send a plain prompt."

Templates = str | dict[str, str] | None
"""A checkpoint's chat template, or several of them by name."""


def saved_templates(folder: Path, tokenizer_config: dict[str, Any]) -> Templates:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    saved: str | list[dict[str, str]] | None
    saved = tokenizer_config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    return {entry["name"]: entry["template"] for entry in saved} if isinstance(saved, list) else saved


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
        message = "continue_final_message needs add_generation_prompt to be false."
        raise InvalidInputError(message, "continue_final_message")
