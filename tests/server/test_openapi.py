"""The API reference: its examples answer, and real replies are as it describes them."""

import json
import shutil
from urllib.parse import quote

import jsonschema
import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from tests.readouts.test_pooling import save
from tests.support import serving, tiny
from tests.support.adapters import save_adapter
from tests.support.scenes import PRITHVI

KEY = {"Authorization": "Bearer key"}
EVERYTHING = [
    *("--api-key=key", "--enable-control-routes", "--allow-runtime-lora-updating", "--enable-tokenizer-info-endpoint"),
    *("--enable-prompt-tokens-details", "--enable-per-request-metrics", *serving.PROCESSORS),
]


class Reference:
    """A server and its description. `adapter` replaces the examples' path, as their notes ask."""

    def __init__(self, server, adapter=""):
        self.with_adapter = lambda text: text.replace("./my-adapter", str(adapter))
        self.url, self.document = server.url, requests.get(server.url + "/openapi.json").json()
        paths = self.document["paths"]
        self.operations = {(method, path): paths[path][method] for path in paths for method in paths[path]}

    def execute(self, path, method="post", status=200, **changes):
        """Sends what Swagger UI would, with `changes` to the body, and checks the reply against its description."""
        operation, url, query = self.operations[method, path], path, {}
        for parameter in operation.get("parameters", ()):
            if parameter["in"] == "path":
                url = url.replace(f"{{{parameter['name']}}}", quote(parameter["example"], safe=""))
            elif "default" in parameter["schema"]:
                query[parameter["name"]] = json.dumps(parameter["schema"]["default"]).strip('"')
        body = None
        if "requestBody" in operation:
            given = operation["requestBody"]["content"]["application/json"]
            examples = [own["value"] for own in given.get("examples", {}).values()] or [given["example"]]
            for example in examples:
                self.validate(example, given["schema"])
            body = json.loads(self.with_adapter(json.dumps(examples[0]))) | changes
        reply = requests.request(method, self.url + url, params=query, json=body, headers=KEY)
        assert reply.status_code == status, (path, reply.text)
        described = operation["responses"][str(status)].get("content", {})
        if not reply.content:
            assert not described, path
            return None
        schema = described[kind := reply.headers["content-type"].partition(";")[0]]["schema"]
        if kind != "application/json":
            return kind
        self.validate(reply.json(), schema)
        return reply.json()

    def example_names(self, path):
        return list(self.operations["post", path]["requestBody"]["content"]["application/json"]["examples"])

    def validate(self, value, schema):
        """A key that is not described fails too, at any depth, unless its object says that it has others."""
        schemas = self.document["components"]["schemas"]
        closed = {name: {"additionalProperties": False} | own for name, own in schemas.items()}
        jsonschema.Draft202012Validator(schema | {"components": {"schemas": closed}}).validate(value)


@pytest.fixture(scope="module")
def chat(folder, reference, tmp_path_factory):
    save_adapter(reference, adapter := tmp_path_factory.mktemp("adapter"))
    with serving.serve(folder, *EVERYTHING, "--served-model-name", "secret", "MODEL") as server:
        yield Reference(server, adapter)


@pytest.fixture(scope="module")
def several(folder, tmp_path_factory):
    """An open server with a classifier, a token classifier, an embedder and a chat model."""
    encoders = {kind: tmp_path_factory.mktemp(kind) for kind in ("sequence", "token", "Model")}
    for kind, path in encoders.items():
        save(path, kind=kind, num_labels=3)
        tiny.save_tokenizer(path, tiny.byte_level_tokenizer())
    with serving.serve(*encoders.values(), folder) as server:
        yield Reference(server)


def test_every_route_and_field_is_described(chat):
    assert len(chat.operations) >= 42
    for key, operation in chat.operations.items():
        assert operation.keys() >= {"summary", "tags"}, key
        assert "422" not in operation["responses"], key
        assert all(parameter["description"] for parameter in operation.get("parameters", ())), key
    for name, schema in chat.document["components"]["schemas"].items():
        assert not [field for field, own in schema.get("properties", {}).items() if not own.get("description")], name


def test_a_field_has_its_own_text_or_that_of_its_namesake(chat):
    def text(schema, field):
        return chat.document["components"]["schemas"][schema]["properties"][field]["description"]

    assert text("ChatBody", "latent_top_k") == 'How many tokens "soft" mixes.'  # from SamplingParams
    assert text("RerankBody", "priority") == text("ChatBody", "priority")
    assert text("ChatBody", "logprobs") != text("CompletionBody", "logprobs")
    assert text("ChatBatchBody", "messages") == "A list of conversations."
    assert text("RerankBody", "top_n").endswith("Also named `top_k`.")


def test_a_key_is_asked_for_where_it_is_needed_and_the_models_name_is_kept_back(chat):
    assert chat.document["security"] == [{"key": []}]
    assert {path for (_, path), own in chat.operations.items() if own.get("security") == []} == {"/health", "/ping"}
    assert "secret" not in json.dumps(chat.document)


def test_routes_with_no_body_show_how_to_name_a_model(chat):
    controls = [key for key, own in chat.operations.items() if own["tags"] == ["Control"] and "requestBody" not in own]
    assert len(controls) == 7
    for key in (*controls, ("get", "/tokenizer_info")):
        (model,) = [own for own in chat.operations[key]["parameters"] if own["name"] == "model"]
        assert (model["in"], model.get("required", False)) == ("query", False), key


def test_each_example_answers_in_the_order_of_the_page(chat):
    assert chat.example_names("/pooling") == ["Text", "Scene"]
    for method, path in chat.operations:
        if path != "/classify":
            chat.execute(path, method)


def test_replies_with_every_option_are_as_described(chat):
    inside = {"hidden_states": "last", "attention_layers": [0], "return_token_ids": True, "prompt_logprobs": 1}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    for encoding in ("float", "base64"):
        fields = inside | {"encoding_format": encoding, "max_tokens": 2}
        chat.execute("/v1/completions", **fields, logprobs=2, echo=True)
        chat.execute("/generate", **fields, logprobs=2)
        for path in ("/v1/chat/completions", "/v1/chat/completions/batch"):
            chat.execute(path, **fields, logprobs=True, top_logprobs=2)
        for path in ("/v1/embeddings", "/pooling"):
            chat.execute(path, hidden_layers=[1], encoding_format=encoding)
        chat.execute("/unembed", encoding_format=encoding)
    named = {"type": "function", "function": {"name": "f"}}
    assert chat.execute("/v1/chat/completions", tools=tools, tool_choice=named)["choices"][0]["message"]["tool_calls"]
    assert chat.execute("/v1/responses", **serving.saying("a"), top_logprobs=1)["status"] == "completed"
    assert chat.execute("/v1/messages", **serving.saying("ab"), stop_sequences=["b"])["stop_sequence"] == "b"
    chat.execute("/v2/embed", embedding_types=["float", "base64", "binary", "ubinary"])
    chat.execute("/rerank", documents=[[5, 6]])
    chat.execute("/rerank", return_documents=False)
    assert chat.execute("/invocations", input=None, prompt="a")["object"] == "text_completion"


def test_streams_bytes_and_errors_are_as_described(chat):
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
        assert chat.execute(path, stream=True) == "text/event-stream"
        chat.execute(path, status=400, temperature=-1)
        chat.execute(path, status=404, model="absent")
    assert chat.execute("/generate", stream=True) == "application/x-ndjson"
    assert chat.execute("/v1/embeddings", encoding_format="bytes") == "application/octet-stream"


def test_each_example_finds_its_model_among_several(several, folder):
    for method, path in several.operations:
        if "adapter" not in path:
            several.execute(path, method)
    assert several.execute("/v1/models/{name}", "get")["id"] == str(folder)
    assert "/sleep" not in several.document["paths"]
    assert "security" not in several.document


def test_labels_entities_and_late_chunks_are_as_described(several):
    assert several.execute("/classify", hidden_layers=[1])["data"][0]["hidden_states"]
    tagger = several.execute("/v1/models", "get")["data"][1]["id"]
    assert several.execute("/pooling", model=tagger)["data"][0]["entities"]
    assert several.execute("/v1/embeddings", late_chunking_params={"chunk_size": 4})["data"][0]["late_chunking"]


@pytest.mark.slow
def test_a_prithvi_server_shows_a_scene_first_and_answers_it_as_described():
    with serving.serve(PRITHVI) as server:
        assert (reference := Reference(server)).example_names("/pooling") == ["Scene", "Text"]
        assert sum(own["pixels"] for own in reference.execute("/pooling")["data"]["classes"]) == 16 * 16


@pytest.mark.slow
def test_try_it_out_in_a_browser(chat):
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"]).new_page()
        page.goto(chat.url + "/docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".modal-ux input").fill("key")
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux .btn-done").click()
        expect(page.locator(".opblock")).to_have_count(len(chat.operations))
        for path in ("/v1/chat/completions", "/v1/models/{name}", "/pause", "/resume"):  # each kind of form
            block = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
            block.locator(".opblock-summary-control").click()
            block.get_by_role("button", name="Try it out").click()
            with page.expect_response(lambda reply: reply.request.resource_type == "fetch") as answer:
                block.get_by_role("button", name="Execute").click()
            assert answer.value.status == 200, (path, answer.value.text())
