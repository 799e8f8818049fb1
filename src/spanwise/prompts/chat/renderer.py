"""Renders Jinja chat templates in a sandbox, in the dialect that checkpoints are written for."""

import functools
import json
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat.messages import WrittenArguments, text_part
from spanwise.prompts.chat.template import NO_TEMPLATE, Templates, check_ending, chosen_source


class ChatTemplate:
    """A compiled chat template."""

    def __init__(self, source: str) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json  # Jinja's own filter escapes HTML
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise InvalidInputError(f"chat_template is not valid Jinja: {error}.", "chat_template") from error

    @staticmethod
    def choose(saved: Templates, requested: str | None, with_tools: bool) -> "ChatTemplate":
        if not (source := chosen_source(saved, requested, with_tools)):
            raise InvalidInputError(NO_TEMPLATE, "chat_template")
        return compiled(source)

    def render(
        self, messages: list[Any], add_generation_prompt: bool, continue_final_message: bool, variables: dict[str, Any]
    ) -> str:
        check_ending(add_generation_prompt, continue_final_message)
        mark = secrets.token_hex(16)
        # The marker shows where to cut, and the space after it shows whether the template trims content.
        if continue_final_message:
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
            message = "The chat template drops the final message: leave continue_final_message out, or use another."
            raise InvalidInputError(message, "continue_final_message")
        return before if after.startswith(" ") else before.rstrip()


compiled = functools.lru_cache(maxsize=16)(ChatTemplate)


def _extended(content: Any, text: str) -> Any:
    """Appends text to a message's content, which is a string or a list of parts."""
    match content:
        case [*earlier, {"text": str(last)} as part]:  # some templates read only one part
            return [*earlier, {**part, "text": last + text}]
        case list():
            return [*content, text_part(text)]
    return f"{content or ''}{text}"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    if isinstance(value, WrittenArguments) and not ensure_ascii and not options:
        return value.as_written
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
