"""One client's request, or its stalling, must not hurt the others."""

import contextlib
import functools
import itertools
import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
import trustme
from pydantic import ValidationError

from spanwise.readouts.grammars import Grammars
from spanwise.server.http.errors import RefusedFieldError
from spanwise.server.openai import choices
from spanwise.server.routes import ROUTES
from tests.engine.test_hazards import post, seeing, served
from tests.models.test_vision import GLM, url_part
from tests.support import serving
from tests.support.serving import CHAT, COMPLETE, wait_for
from tests.support.tiny import greedy, random_ids, run

IDS = random_ids(600)
ENDLESS = {
    "prompt": [5],
    "max_tokens": 690,
    "ignore_eos": True,
    "logits_processors": [{"name": "slow", "args": [0.01]}],
}


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--request-memory-bytes=40M", "--client-timeout=2", "--max-num-seqs=8", "--max-logprobs=-1"]
    with serving.serve(folder, *flags, *serving.PROCESSORS) as running:
        yield running
        running.wait_until_idle()
        assert "Traceback" not in running.log.read_text()


def connect(server, data=b""):
    link = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60)
    link.sendall(data)
    return link


def head(route, length):
    fields = f"Host: x\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return f"POST {route} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def sent(server, route, **body):
    return connect(server, head(route, len(data := json.dumps(body).encode())) + data)


def is_served(server):
    return server.post(COMPLETE, prompt=[5], max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("prompt_logprobs", {"prompt": IDS, "prompt_logprobs": 20, "n": 512}),
        ("echo", {"prompt": IDS, "echo": True, "logprobs": 20, "n": 512}),
        ("logprobs", {"prompt": [5], "logprobs": -1, "max_tokens": 600, "n": 20}),
        ("hidden_states", {"prompt": IDS, "hidden_states": "all", "n": 100, "encoding_format": "base64"}),
        ("max_tokens", {"prompt": [[5]] * 100, "max_tokens": 699, "n": 10}),
        ("allowed_token_ids", {"prompt": [[5]] * 1000, "allowed_token_ids": [5] * 1000}),
        ("body", {"prompt": [5], "unknown": [1000] * 700_000}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_the_budget_is_refused_by_its_largest_part(server, field, body):
    error = server.send(COMPLETE, **{"max_tokens": 1} | body).json()["error"]
    assert (error["code"], error["param"]) == (400, field)
    assert "--request-memory-bytes" in error["message"]


@pytest.mark.parametrize("schema", dict.fromkeys(route.schema for route in ROUTES.values()), ids=lambda s: s.__name__)
def test_no_field_makes_an_error_for_each_of_its_items(schema):
    for name, value in itertools.product(schema.model_fields, [[[]] * 2000, dict.fromkeys(map(str, range(2000)), ())]):
        errors = []
        try:
            schema.model_validate({name: value})
        except ValidationError as error:
            errors = error.errors()
        except RefusedFieldError:
            pass
        assert len(errors) < 20, name


def test_requests_that_fit_only_alone_wait_for_room(server):
    body = {"prompt": IDS, "hidden_states": "all", "n": 70, "max_tokens": 1, "encoding_format": "base64", "seed": 0}
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: server.post(COMPLETE, **body)["choices"], range(3)))
    assert len(replies[0]) == 70
    assert replies[0] == replies[1] == replies[2]


def test_a_large_reply_comes_in_pieces_and_its_shared_part_is_made_once(folder, llm, monkeypatch):
    unpacked, calls = choices.unpacked, []
    monkeypatch.setattr(choices, "unpacked", lambda *arguments: calls.append(1) or unpacked(*arguments))
    with served(folder) as client:
        reply = client.post(COMPLETE, json={"prompt": IDS, "prompt_logprobs": 5, "n": 40, "max_tokens": 1})
        assert len(calls) == len(IDS) - 1
    assert "content-length" not in reply.headers
    expected = run(llm, IDS, greedy(1, prompt_logprobs=5)).prompt_logprobs
    expected = [entry and {str(id): (own.rank, own.decoded_token) for id, own in entry.items()} for entry in expected]
    assert [choice["index"] for choice in reply.json()["choices"]] == list(range(40))
    for choice in reply.json()["choices"]:
        found = choice["prompt_logprobs"]
        assert [e and {id: (own["rank"], own["decoded_token"]) for id, own in e.items()} for e in found] == expected


@pytest.mark.parametrize("wide", [{"n": 16}, {"prompt": [[5]] * 16}], ids=str)
def test_a_wide_request_shares_the_slots(server, wide):
    with sent(server, COMPLETE, **ENDLESS | wide):
        wait_for(lambda: server.metric("num_requests_running"))
        finished = server.metric("request_success_total")
        assert is_served(server)
        assert server.metric("request_success_total") == finished + 1
    server.wait_until_idle()


def test_stalled_uploads_shut_no_small_request_out_and_get_a_408(server):
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(connect(server, head(COMPLETE, 8 << 20) + b" " * 9999)) for _ in range(6)]
        assert is_served(server)
        assert [link.recv(12) for link in links] == [b"HTTP/1.1 408"] * 6


def test_idle_connections_and_endless_headers_are_closed(server):
    with connect(server) as silent, connect(server, b"GET /health HTTP/1.1\r\nHost:") as begun:
        assert silent.recv(1) == begun.recv(1) == b""
    with connect(server, b"GET /health HTTP/1.1\r\n") as endless, contextlib.suppress(ConnectionError):
        for _ in range(4000):
            endless.sendall(b"Header: " + b"x" * 8000 + b"\r\n")
        pytest.fail("it took 32 MB of headers")


def test_a_client_that_does_not_read_gives_way_to_one_that_waits(server):
    body = {"prompt": IDS, "hidden_states": "all", "n": 70, "max_tokens": 1, "encoding_format": "base64"}
    with sent(server, COMPLETE, **body) as deaf:
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert len(server.post(COMPLETE, **body)["choices"]) == 70


@pytest.mark.parametrize("hard", [256, 4096], ids=["low hard limit", "low soft limit"])
def test_more_clients_than_descriptors_all_get_replies(folder, hard):
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, hard))
    with serving.serve(folder, preexec_fn=limit) as server, contextlib.ExitStack() as stack:
        assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (hard, hard)
        links = [stack.enter_context(sent(server, COMPLETE, prompt=[5], max_tokens=1)) for _ in range(270)]
        assert [link.recv(12) for link in links] == [b"HTTP/1.1 200"] * len(links)


def test_silent_tls_clients_give_way_when_there_is_no_room(folder, tmp_path):
    authority, pem, trusted = trustme.CA(), tmp_path / "server.pem", tmp_path / "authority.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(trusted)
    flags = ["--ssl-certfile", pem, "--client-timeout=999"]
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
    with serving.serve(folder, *flags, preexec_fn=limit) as server, contextlib.ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(connect(server))
        assert requests.get(server.url + "/health", verify=trusted, timeout=60).ok
        assert "Traceback" not in server.log.read_text()


def test_a_silent_host_holds_no_thread_and_waits_end_with_the_client_or_the_server():
    with socket.create_server(("127.0.0.1", 0), backlog=64) as host, contextlib.ExitStack() as stack:
        server = stack.enter_context(serving.serve(GLM, "--allowed-media-domains=127.0.0.1", "--shutdown-timeout=0"))
        messages = seeing(url_part(f"http://127.0.0.1:{host.getsockname()[1]}/a.png"))
        upload = stack.enter_context(connect(server, head(COMPLETE, 99) + b"{"))
        clients, fetches = [], []
        for _ in range(40):
            clients.append(stack.enter_context(sent(server, CHAT, messages=messages)))
            fetches.append(stack.enter_context(host.accept()[0]))
        assert is_served(server)

        clients[0].close()
        fetches[0].settimeout(60)
        while fetches[0].recv(4096):
            pass
        server.process.terminate()
        assert clients[1].recv(12) == upload.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("pattern", ["[a-f]{3}", "(unclosed"])
def test_one_grammar_compiles_once_however_many_ask(folder, monkeypatch, pattern):
    builds, waiting, build, shared = [], threading.Semaphore(0), Grammars._build, Grammars._shared

    def slow(*arguments):
        builds.append(all(waiting.acquire(timeout=60) for _ in range(12)))
        return build(*arguments)

    monkeypatch.setattr(Grammars, "_build", slow)
    monkeypatch.setattr(Grammars, "_shared", lambda *arguments: waiting.release() or shared(*arguments))
    status = 400 if "(" in pattern else 200
    with served(folder) as client, ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda _: post(client, COMPLETE, status, prompt="a", guided_regex=pattern), range(12)))
    assert builds == [True]
    assert status == 200 or {reply["error"]["param"] for reply in replies} == {"guided_regex"}


def test_health_tells_of_a_stuck_step_and_shutdown_does_not_wait_for_it(folder):
    flags = ["--step-timeout=0.5", "--shutdown-timeout=0", *serving.PROCESSORS]
    with serving.serve(folder, *flags) as server, ThreadPoolExecutor(1) as pool:

        def stall(seconds):
            reply = pool.submit(
                server.send, COMPLETE, prompt=[5], max_tokens=1, logits_processors=[{"name": "slow", "args": [seconds]}]
            )
            wait_for(lambda: "--step-timeout" in requests.get(server.url + "/health").text)
            return reply

        assert stall(2).result().ok
        assert requests.get(server.url + "/health").ok
        stuck = stall(9999)
        assert server.send(COMPLETE, prompt=[5]).status_code == requests.get(server.url + "/health").status_code == 503
        server.process.terminate()
        assert stuck.result().status_code == 503
        assert server.process.wait(60) == 0
