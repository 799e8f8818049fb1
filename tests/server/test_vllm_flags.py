"""vLLM's server flags: each works, has no effect, or is refused by name."""

import socket
import tempfile
from pathlib import Path

import pytest

from spanwise.cli.main import main
from spanwise.compat import server_flags
from spanwise.server import run
from spanwise.server.batch import runner
from tests.support import serving


@pytest.fixture
def started(monkeypatch):
    """The arguments that each command would have run with."""
    found = []
    monkeypatch.setenv("PILLOW_BLOCK_SIZE", "64m")
    monkeypatch.setattr(run, "serve", lambda *arguments: found.append(arguments))
    monkeypatch.setattr(runner, "run_batch", lambda *arguments: found.append(arguments[:2]))
    return found


def flag(name):
    kind = server_flags.OPTIONS[name].annotation
    return "--" + name.replace("_", "-") + ("" if kind is bool else "=3")


@pytest.mark.parametrize("command", [["serve"], ["run-batch", "-i", "a", "-o", "b"]])
def test_flags_with_no_effect_change_no_option(started, command):
    idle = ["--no-enable-scale-out", "--fingerprint-mode=none", "--h11-max-header-count=256"]
    idle += ["--port=1", "--url=any", "--max-num-queued-tokens=1"] * (command[0] == "run-batch")
    assert main([*command, "any"]) == main([*command, "any", *idle, *map(flag, server_flags.NO_EFFECT)]) == 0
    assert started[0] == started[1]


def test_the_others_are_refused_with_advice(started, capsys):
    for name, (_, _, advice) in server_flags.REFUSED.items():
        assert main(["serve", "any", flag(name)]) == 1
        assert f"{name} is not supported: {advice}" in capsys.readouterr().err
    assert main(["serve", "any", "--reasoning-parser=qwen3", '--reasoning-config={"reasoning_start_str": "<a>"}']) == 1
    assert not started


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--enable-reasoning --reasoning-parser deepseek_r1", "reasoning_parser", "deepseek_r1"),
        ("--structured-outputs-config.reasoning_parser qwen3", "reasoning_parser", "qwen3"),
        ("--pooler-config.enable_chunked_processing true", "max_embed_len", 1 << 20),
        ('--override-pooler-config {"enable_chunked_processing":true,"max_embed_len":9}', "max_embed_len", 9),
    ],
)
def test_some_stand_for_a_servers_own(started, flags, name, value):
    assert main(["serve", "any", *flags.split()]) == 0
    assert getattr(started[0][1], name) == value


def test_the_queues_other_name(started):
    assert main(["serve", "any", "--max-num-queued-reqs=7"]) == 0
    assert started[0][1].max_queued_requests == 7
    assert main(["serve", "any", "--max-num-queued-reqs=7", "--max-queued-requests=8"]) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--middleware=absent.module"], "cannot be imported"),
        (["--middleware=os.getcwd"], "a class or an async function"),
        (["--ssl-certfile=any", "--ssl-ciphers=none-such"], "names no cipher"),
        ([f"--uds={__file__}"], "choose another --uds"),
    ],
)
def test_bad_flags_fail_before_the_model_loads(flags, cause, capsys, monkeypatch):
    monkeypatch.setenv("PILLOW_BLOCK_SIZE", "64m")
    assert main(["serve", "absent-model", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_unix_socket_is_taken_over_only_if_abandoned(folder, capsys, monkeypatch):
    monkeypatch.setenv("PILLOW_BLOCK_SIZE", "64m")
    with tempfile.TemporaryDirectory() as parent:  # pytest's may be too long for a socket
        path = Path(parent, "socket")
        with socket.socket(socket.AF_UNIX) as killed:
            killed.bind(str(path))
        with serving.serve(folder, "--uds", path):
            assert main(["serve", "absent-model", "--uds", str(path)]) == 1
            assert "choose another --uds" in capsys.readouterr().err
            with socket.socket(socket.AF_UNIX) as client:
                client.settimeout(60)
                client.connect(str(path))
                client.sendall(b"GET /health HTTP/1.1\r\nHost: any\r\n\r\n")
                assert client.recv(99).startswith(b"HTTP/1.1 200")
        assert not path.exists()
