"""`spanwise chat`: at a terminal, whose keys come through a pipe, and with its input piped."""

import asyncio
import io
import itertools
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from spanwise import InvalidInputError
from spanwise.cli.chat_prompt import converse
from spanwise.cli.chat_session import ChatSession
from spanwise.cli.main import main
from spanwise.engine.engine import Engine
from spanwise.options import EngineArgs
from spanwise.sampling_params import RequestOutputKind
from tests.support import tiny
from tests.support.tiny import greedy

GLM = Path(__file__).parents[1] / "data" / "glm4v-tiny"
GREEDY = ["--temperature", "0", "--max_tokens=6", "--ignore-eos", "--dtype", "float32"]
UP, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x1b\r"


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(EngineArgs(folder, dtype="float32", max_model_len=128))


def session(engine, max_tokens=3, system=None, images=(), **options):
    params = greedy(max_tokens, output_kind=RequestOutputKind.DELTA, **options)
    return ChatSession(engine, params, system, list(images))


def type_into(chat, keys):
    """Gives the texts of the user's messages."""
    with create_pipe_input() as pipe, create_app_session(pipe, DummyOutput()):
        pipe.send_text(keys + CTRL_D)
        converse(chat)
    return [message["content"][-1] for message in chat.messages[::2]]


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def user(content):
    return {"role": "user", "content": content}


def test_a_paste_is_one_turn(engine, llm, capsys):
    text, system = "  if a:\n\n    /exit", {"role": "system", "content": "Hi"}
    assert type_into(session(engine, system="Hi"), pasted(text.replace("\n", "\r") + "\r") + "\r") == [text]
    printed = capsys.readouterr()
    assert printed.out == llm.chat([system, user(text)], greedy(3))[0].outputs[0].text + "\n"
    assert re.search(r"\[3 tokens, [\d.]+ tokens/s, cut off by --max-tokens\]", printed.err)


@pytest.mark.parametrize(
    ("keys", "sent", "told"),
    [
        (f"a{ALT_ENTER}b\r\r  \r", ["a\nb"], ""),
        (f"a\rb{CTRL_C}c\r", ["a", "c"], "To leave"),
        ("a\r/clear\rb\r", ["b"], "new conversation"),
        ("a\r/exit\rb\r", ["a"], ""),
        ("/help\r", [], "/image PATH"),
        ("/quit\r", [], "There is no command /quit"),
        ("a\r/clear the table\r", ["a"], "takes nothing after it"),
        (" /exit\r// a\r/usr/bin\r" + pasted("/a\nb") + "\r", ["/exit", "// a", "/usr/bin", "/a\nb"], ""),
        ("/image\r", [], "Name a file"),
        ("/image /no/such's.png\r", [], "There is no file"),
        (f"/image {GLM / 'case.png'}\ra\r", ["a"], "takes no images"),
    ],
)
def test_keys_and_commands(engine, capsys, keys, sent, told):
    assert type_into(session(engine, 1), keys) == sent
    assert told in capsys.readouterr().err


def test_a_message_that_does_not_fit_changes_nothing_and_can_be_recalled(engine, capsys, monkeypatch):
    long, chat = "~" * 80, session(engine)
    assert type_into(chat, f"{long}\r{long}b\r") == [long]
    assert "does not fit in the context, which holds 128 tokens" in capsys.readouterr().err

    def recall_once_history_has_loaded(editor, prompt=PromptSession.prompt):
        def later():
            asyncio.get_running_loop().call_later(0.01, editor.input.send_text, next(turns))

        return prompt(editor, pre_run=later)

    turns = iter([f"{long}c\r", "/clear\r", f"{UP}{UP}\r", CTRL_D])
    monkeypatch.setattr(PromptSession, "prompt", recall_once_history_has_loaded)
    with create_pipe_input() as pipe, create_app_session(pipe, DummyOutput()):
        converse(chat)
    assert chat.messages[0] == user([long + "c"])


def test_a_reply_that_fills_the_context_is_kept(engine, capsys):
    assert type_into(session(engine, None), "a\rb\r") == ["a"]
    assert "cut off as the context is full" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [0, 2])
def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(engine, llm, capsys, monkeypatch, steps):
    first = llm.chat([user("a")], greedy(3))[0].outputs[0]
    calls, step = itertools.count(), engine.step
    monkeypatch.setattr(
        engine, "step", lambda: signal.raise_signal(signal.SIGINT) if next(calls) == 3 + steps else step()
    )
    chat = session(engine)
    assert type_into(chat, "a\rb\rc\r") == (["a", "b", "c"] if steps else ["a", "c"])
    assert chat.messages[1]["content"] == first.text
    assert ("tokens/s, stopped]" if steps else "Stopped. Your message was not sent") in capsys.readouterr().err


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_reply_cannot_command_a_terminal(engine, tokenizer, capsys, monkeypatch, is_terminal):
    text = "\x1b]0;a\x07\x9b2J\r\x08\té\n"
    ids = tokenizer.encode(text, add_special_tokens=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    chat = session(engine, len(ids), logits_processors=[tiny.script(ids)])
    assert chat.ask("a").text == text
    assert capsys.readouterr().out == ("\\x1b]0;a\\x07\\x9b2J\\x0d\\x08\té\n" if is_terminal else text) + "\n"


def test_an_image_goes_with_the_next_message_alone(tmp_path, capsys):
    image = Path(shutil.copy(GLM / "case.png", tmp_path / "my case.png"))
    (broken := tmp_path / "broken.png").write_text("a")
    chat = session(Engine(EngineArgs(GLM, dtype="float32")))
    keys = f"/image {image}\r/image\ra\r/image {broken}\r/image '{image}'\rb\rc\r"
    assert type_into(chat, keys) == ["a", "b", "c"]
    part = {"type": "image", "image": image.read_bytes()}
    assert [message["content"][:-1] for message in chat.messages[::2]] == [[], [part], []]
    assert "broken.png was not attached" in capsys.readouterr().err


def test_an_image_flag_that_the_model_cannot_take_is_refused_at_once(engine):
    with pytest.raises(InvalidInputError, match="takes no images"):
        type_into(session(engine, images=[(GLM / "case.png").read_bytes()]), "")


def test_piped_lines_are_turns_until_cleared(llm, folder, capsys, monkeypatch):
    first = llm.chat([user("Hello")], greedy(6))[0].outputs[0].text
    second = llm.chat([user("Hello"), {"role": "assistant", "content": first}, user("/exit")], greedy(6))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\n/exit\n/clear\nHello\n"))
    assert main(["chat", str(folder), *GREEDY]) == 0
    assert capsys.readouterr().out == f"{first}\n{second[0].outputs[0].text}\n{first}\n"
