"""Renders Jinja chat templates in a sandbox, in the dialect that checkpoints are written for."""

import functools
import json
import os
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from spanwise.core.errors import InvalidInputError
from spanwise.utils.files import read_json, read_text

NO_TEMPLATE = "This model has no chat template: pass one as chat_template, or send a plain prompt."

Templates = str | dict[str, str] | None
"""One template, or several by name."""


def saved_templates(folder: Path, tokenizer_config: dict[str, Any]) -> Templates:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    saved: str | list[dict[str, str]] | None
    saved = tokenizer_config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    return {entry["name"]: entry["template"] for entry in saved} if isinstance(saved, list) else saved


def template_source(file_or_source: str | None) -> str | None:
    """What an operator or a script names as its template."""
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
    """Empty if there is no template."""
    named = saved if isinstance(saved, dict) else {"default": saved or ""}
    name = requested or ("tool_use" if with_tools and "tool_use" in named else "default")
    return named.get(name, requested or "")


def check_ending(add_generation_prompt: bool, continue_final_message: bool) -> None:
    if add_generation_prompt and continue_final_message:
        message = "continue_final_message needs add_generation_prompt to be false."
        raise InvalidInputError(message, "continue_final_message")


class ChatTemplate:
    def __init__(self, source: str) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's escapes for HTML
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise InvalidInputError(f"chat_template is not valid Jinja: {error}.", "chat_template") from error

    @staticmethod
    def choose(saved: Templates, requested: str | None, with_tools: bool) -> "ChatTemplate":
        if not (source := chosen_source(saved, requested, with_tools)):
            raise InvalidInputError(NO_TEMPLATE, "chat_template")
        return _compiled(source)

    def render(
        self, messages: list[Any], add_generation_prompt: bool, continue_final_message: bool, variables: dict[str, Any]
    ) -> str:
        check_ending(add_generation_prompt, continue_final_message)
        mark = secrets.token_hex(16)
        if continue_final_message:  # the mark shows where to cut, and its space whether the template trims
            messages = [*messages[:-1], {**messages[-1], "content": _extended(messages[-1].get("content"), f"{mark} ")}]
        try:
            text = self._template.render(
                {**variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidInputError(f"The chat template rejects these messages: {error}", "messages") from error
        if not continue_final_message:
            return text
        before, found, after = text.partition(mark)
        if not found:
            message = "continue_final_message needs a template that keeps the final message."
            raise InvalidInputError(message, "continue_final_message")
        return before if after.startswith(" ") else before.rstrip()


_compiled = functools.lru_cache(maxsize=16)(ChatTemplate)


def _extended(content: Any, text: str) -> Any:
    return [*content, {"type": "text", "text": text}] if isinstance(content, list) else f"{content or ''}{text}"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
