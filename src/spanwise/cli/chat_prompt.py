"""`spanwise chat` at a terminal: line editing, history and the slash commands."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from spanwise.cli.chat_session import ChatSession, Reply, harmless
from spanwise.core.errors import InvalidInputError

COMMANDS = ("/clear", "/exit", "/help", "/image")
COMMAND = re.compile(r"(/[\w?-]*)(?:[ \t]+(.*))?")
"""One line that starts with a slash and a word. A pasted comment or a path such as /usr/bin does not match."""
HELP = """\
/image PATH  Attach an image to your next message. With no PATH, remove those attached
/clear       Start a new conversation
/help        Show this
/exit        Leave, as Ctrl-D does

Enter sends, and Alt-Enter starts a new line. A paste is one message. Up and Down recall what you sent.
Ctrl-C stops a reply, or clears the line. To send text that looks like a command, put a space before it."""
TOO_LONG = "This model's maximum context length"  # as documented for clients
NOT_SENT = "Your message was not sent: Up brings it back."


def converse_in_terminal(chat: ChatSession) -> None:
    with create_app_session(output=create_output(always_prefer_tty=True)):  # standard output may be a file
        converse(chat)


def converse(chat: ChatSession) -> None:
    """Reads messages and commands until the user leaves."""
    for image in chat.first_images:
        chat.check_image(image)
    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        completer=_CommandCompleter(),
        complete_style=CompleteStyle.READLINE_LIKE,
    )
    _tell("Type a message, or /help. Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            try:
                _handle_input(chat, editor.prompt().rstrip())
            except KeyboardInterrupt:
                _tell("To leave, press Ctrl-D or type /exit.")


def _handle_input(chat: ChatSession, text: str) -> None:
    match command.groups() if (command := COMMAND.fullmatch(text)) else None:
        case None if text:
            _send(chat, text.lstrip("\n") if "\n" in text else text.lstrip())  # a paste keeps its indentation
        case "/exit", None:
            raise EOFError
        case "/help", None:
            _tell(HELP)
        case "/clear", None:
            chat.clear()
            _tell(
                "This is a new conversation." + " The attached images go with your next message." * bool(chat.attached)
            )
        case "/image", None:
            _tell("The attached images were removed." if chat.attached else "Name a file, as in /image photo.jpg.")
            chat.attached = []
        case "/image", str(name):
            _attach(chat, name)
        case name, _:
            problem = f"{name} takes nothing after it" if name in COMMANDS else f"There is no command {name}"
            _tell(f"{problem}: see /help. To send this to the model, put a space before it.")


def _send(chat: ChatSession, text: str) -> None:
    try:
        _tell(_summary(chat, chat.ask(text, stoppable=True)))
    except InvalidInputError as error:
        problem = str(error)
        if problem.startswith(TOO_LONG):  # whose own advice is for programs
            remedy = "Shorten it, or start a new conversation with /clear." if chat.messages else "Shorten it."
            problem = f"The message does not fit in the context, which holds {chat.max_model_len} tokens. {remedy}"
        _tell(f"{problem}\n{NOT_SENT}")


def _summary(chat: ChatSession, reply: Reply) -> str:
    if not reply.tokens and reply.finish_reason is None:
        return f"Stopped. {NOT_SENT}"
    facts = [f"{reply.tokens} token{'s' * (reply.tokens != 1)}"]
    if reply.tokens_per_second:
        facts.append(f"{reply.tokens_per_second:.1f} tokens/s")
    if reply.finish_reason is None:
        facts.append("stopped")
    elif reply.finish_reason == "length":
        is_full = reply.tokens != chat.params.max_tokens
        facts.append("cut off as the context is full: /clear starts anew" if is_full else "cut off by --max-tokens")
    return f"[{', '.join(facts)}]"


def _attach(chat: ChatSession, name: str) -> None:
    spellings = [name]
    with contextlib.suppress(ValueError):  # a terminal quotes the name of a file that is dropped on it
        spellings.append(" ".join(shlex.split(name)))
    if (path := next(filter(os.path.isfile, map(os.path.expanduser, spellings)), None)) is None:
        return _tell(f"There is no file {name}. Tab completes a path.")
    try:
        chat.check_image(image := Path(path).read_bytes())
    except (OSError, InvalidInputError) as error:
        return _tell(f"{name} was not attached. {error}")
    chat.attached.append(image)
    _tell(f"{name} goes with your next message.")


def _tell(text: str) -> None:
    print(harmless(text), file=sys.stderr)


class _CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if (typed := document.text_before_cursor).startswith("/image "):
            path = Document(typed.removeprefix("/image "))
            yield from PathCompleter(expanduser=True).get_completions(path, complete_event)
        elif typed:
            yield from (Completion(name, -len(typed)) for name in COMMANDS if name.startswith(typed))
