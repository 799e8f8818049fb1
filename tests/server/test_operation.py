"""Running a server: keys, TLS, configuration, overload and shutdown."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import trustme

from spanwise.cli.main import main
from tests.support import serving
from tests.support.serving import CHAT, COMPLETE, wait_for

SLOW = {"prompt": [5], "ignore_eos": True, "logits_processors": ["slow"]}


def test_keys_tls_cors_and_a_root_path(folder, tmp_path):
    authority, pem, trusted = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(trusted)
    flags = ["--api-key", "one", "two", "--ssl-certfile", pem, "--root-path", "/llm", "--shutdown-timeout", "1"]
    with serving.serve(f"--model={folder}", *flags, "--allowed-origins", '["https://app.example"]') as server:

        def ask(method, path, **headers):
            return requests.request(method, server.url + path, headers=headers, verify=trusted)

        assert server.url.startswith("https://127.0.0.1:")
        routes = ask("GET", "/openapi.json").json()["paths"]
        guarded = [(method, path) for path in routes.keys() - {"/health", "/ping"} for method in routes[path]]
        assert len(guarded) >= 9
        for method, path in [*guarded, ("GET", "/unknown"), ("GET", "/health/")]:
            for prefix, key in (("", ""), ("/llm", "Bearer on"), ("", "Basic one"), ("", "Bearer é")):
                reply = ask(method, prefix + path, Authorization=key)
                assert (reply.status_code, reply.json()) == (401, {"error": "Unauthorized"}), path
        assert all(ask("GET", path).ok for path in ("/health", "/llm/health", "/docs", "/llm/static/swagger-ui.css"))
        assert all(ask("GET", path, Authorization="Bearer two").ok for path in ("/v1/models", "/llm/v1/models"))

        preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        assert ask("OPTIONS", COMPLETE, Origin="https://app.example", **preflight).ok
        assert not ask("OPTIONS", COMPLETE, Origin="https://other.example", **preflight).ok


def test_no_tokenizer_a_full_queue_and_a_drain(folder):
    flags = ["--skip-tokenizer-init", "--max-queued-requests", "2", "--logprobs-mode=raw_logits", *serving.PROCESSORS]
    with serving.serve(folder, *flags) as server, ThreadPoolExecutor(2) as pool:
        choice = server.post(COMPLETE, prompt_embeds=[[0.5] * 72], max_tokens=2, logprobs=0)["choices"][0]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        for route, body in (
            (COMPLETE, {"prompt": "text"}),
            (COMPLETE, {"prompt": [5], "stop": "a"}),
            (CHAT, {"messages": [{"role": "user", "content": "text"}]}),
            ("/tokenize", {"prompt": "text"}),
            ("/detokenize", {"tokens": [5]}),
        ):
            error = server.send(route, **body).json()["error"]
            assert error["code"] == 400
            assert f"{folder} was loaded with" in error["message"]
            assert "--skip-tokenizer-init" in error["message"]
        scored = server.send("/generative_scoring", query=[5], items=[[6]], label_token_ids=[7], apply_softmax=False)
        assert "without --logprobs-mode raw_logits" in scored.json()["error"]["message"]

        plain = pool.submit(server.post, COMPLETE, max_tokens=40, **SLOW)
        streamed = pool.submit(server.stream, COMPLETE, max_tokens=40, **SLOW)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        refused = server.send(COMPLETE, prompt=[5])
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert requests.get(server.url + "/health").ok

        server.process.terminate()
        assert plain.result()["usage"]["completion_tokens"] == len(streamed.result()) == 40
        assert server.process.wait(60) == 0


def test_requests_that_outlast_the_drain_get_an_error_object(folder):
    with serving.serve(folder, "--shutdown-timeout", "0", *serving.PROCESSORS) as server, ThreadPoolExecutor(2) as pool:
        plain = pool.submit(server.send, COMPLETE, max_tokens=600, **SLOW)
        streamed = pool.submit(server.stream, COMPLETE, max_tokens=600, **SLOW)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        server.process.terminate()
        assert plain.result().json()["error"]["code"] == streamed.result()[-1]["error"]["code"] == 503
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def parsed(monkeypatch):
    calls = []
    monkeypatch.setattr("spanwise.server.run.serve", lambda *arguments: calls.append(arguments))
    return lambda *arguments: (main(["serve", *map(str, arguments)]), calls.pop())[1]


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_key_variable_never_opens_the_server_unsaid(parsed, monkeypatch, capsys, caplog, empty):
    monkeypatch.setenv("VLLM_API_KEY", empty)
    assert parsed("model")[1].api_key == []
    assert "VLLM_API_KEY is set but empty" in caplog.text
    monkeypatch.setenv("SPANWISE_API_KEY", empty)
    assert main(["serve", "model"]) == 1
    assert "SPANWISE_API_KEY is set but empty" in capsys.readouterr().err
    assert parsed("model", "--api-key", "given")[1].api_key == ["given"]
    monkeypatch.setenv("VLLM_API_KEY", "other")
    assert parsed("model")[1].api_key == ["other"]


def test_an_empty_template_file_is_refused(folder, tmp_path, capsys):
    (template := tmp_path / "template.jinja").write_text("\n")
    assert main(["serve", str(folder), "--port=0", "--chat-template", str(template)]) == 1
    assert "is an empty file" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_flags(parsed, tmp_path, encoding):
    lines = ["model: saved", "port: 1234", "max_model_len: 2k", "api-key: [007, no]", "served-model-name: a"]
    lines += ["enable-prefix-caching: false", "enforce-eager: true", "hf-overrides: {rope_theta: 5e0}", "seed:"]
    (tmp_path / "server.yaml").write_text("\n".join(lines), encoding=encoding, newline="\r\n")
    engine, server = parsed("--config", tmp_path / "server.yaml", "--port=0", "--served_model_name", "b")
    assert (engine.model, engine.max_model_len, engine.hf_overrides) == ("saved", 2000, {"rope_theta": 5})
    assert (engine.enable_prefix_caching, engine.enforce_eager, engine.seed) == (False, True, 0)
    assert (server.host, server.port, server.api_key, server.served_model_name) == (
        "127.0.0.1",
        0,
        ["007", "no"],
        ["b"],
    )
    assert parsed("named", "--config", tmp_path / "server.yaml")[0].model == "named"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("api-key:", "is empty"),
        ("api_key: []", "is empty"),
        ("api-key: a\napi_key: b", "api_key is given again on line 2"),
        ("hf-overrides:\n\ta: 1", "at line 2"),
        ("seed: 0x_", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, capsys, text, named):
    (tmp_path / "server.yaml").write_text(text)
    assert main(["serve", "/no/such/model", "--config", str(tmp_path / "server.yaml")]) == 1
    assert named in capsys.readouterr().err


def test_the_key_may_come_from_the_environment(parsed, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert parsed("model")[1].api_key == ["secret"]
    assert parsed("model", "--api-key", "flag", "-tp", "1", "--max-model-len", "auto")[1].api_key == ["flag"]


def test_start_up_mistakes_are_named_before_the_model_loads(tmp_path, capsys):
    (tmp_path / "bad.yaml").write_text("port: [")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, named in (
            (["--port", taken.getsockname()[1]], "--port"),
            (["--logits-processors", "module:Class"], "name=module:factory"),
            (["--logits-processors", "a=no_such_module:f"], "no_such_module"),
            (["--ssl-certfile", tmp_path / "bad.yaml"], "--ssl-certfile"),
            (["--config", tmp_path / "bad.yaml"], "not valid YAML"),
            (["--config", tmp_path / "absent.yaml"], "absent.yaml"),
            (["--api-key", ""], "api_key"),
        ):
            assert main(["serve", "/no/such/model", *map(str, flags)]) == 1
            assert named in capsys.readouterr().err
