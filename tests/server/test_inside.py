"""Steering, maps, latent steps, guidance and the control routes over HTTP, against the library."""

import base64
import copy
import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import torch

from spanwise import PoolingParams, Steering
from spanwise.server.options import ServerArgs
from tests.support.serving import CHAT, COMPLETE, Server, serve, wire
from tests.support.tiny import WIDTH, greedy, random_ids, reference_greedy, run

IDS, VECTOR = random_ids(20), torch.linspace(-2, 2, WIDTH)
KEY, MESSAGES = {"Authorization": "Bearer secret"}, [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
SCORED = {"query": IDS, "items": [[]], "label_token_ids": [7], "apply_softmax": False}
EDIT = {"vector": wire(VECTOR), "layer": 1}


class KeyedServer(Server):
    def send(self, route, headers=KEY, **body):
        return super().send(route, headers, **body)

    def ask(self, route):
        return requests.get(self.url + route, headers=KEY).json()[route[1:]]


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--enable-control-routes", "--api-key", "secret", "--kv-cache-memory-bytes", 8 << 20) as own:
        yield KeyedServer(**vars(own))


def test_a_completion_equals_the_librarys(server, llm):
    shared = {"latent_steps": 2, "latent_input": "soft", "guidance_scale": 2, "attention_layers": [1]}
    edits = [Steering(VECTOR, 1), Steering(VECTOR, 0, 2, "replace", [-1])]
    (expected,) = run(llm, IDS, greedy(4, steering=edits, negative_prompt=IDS[:3], **shared)).outputs
    edits = [EDIT, {"vector": VECTOR.tolist(), "layer": 0, "scale": 2, "mode": "replace", "positions": [-1]}]
    body = GREEDY | shared | {"prompt": IDS, "steering": edits, "negative_prompt": IDS[:3]}
    reply = server.post(COMPLETE, **body)
    assert reply["choices"][0]["token_ids"] == expected.token_ids
    assert reply["choices"][0]["attentions"] == expected.attentions.tolist()
    assert reply["usage"] == {"prompt_tokens": 20, "completion_tokens": 4, "total_tokens": 24}
    assert server.post("/generate", **body)["attentions"] == [expected.attentions.tolist()]
    body |= {"negative_prompt": {"prompt_embeds": wire(llm.embed_tokens(IDS[:3]))}, "encoding_format": "base64"}
    encoded = server.stream(COMPLETE, **body)[-1]["choices"][0]["attentions"]
    assert np.array_equal(np.load(io.BytesIO(base64.b64decode(encoded))), expected.attentions)


def test_each_chat_api_is_steered_and_guided(server, llm):
    negative = [{"role": "user", "content": "Goodbye"}]
    (result,) = llm.chat(MESSAGES, greedy(4, steering=Steering(VECTOR, 1), guidance_scale=3, negative_prompt=negative))
    assert result.outputs[0].text != llm.chat(MESSAGES, greedy(4))[0].outputs[0].text
    fields = {
        "temperature": 0,
        "ignore_eos": True,
        "steering": [EDIT],
        "guidance_scale": 3,
        "negative_prompt": negative,
    }
    texts = [
        server.post(CHAT, messages=MESSAGES, max_tokens=4, **fields)["choices"][0]["message"]["content"],
        server.post("/v1/messages", messages=MESSAGES, max_tokens=4, **fields)["content"][0]["text"],
        server.post("/v1/responses", input=MESSAGES, max_output_tokens=4, **fields)["output"][0]["content"][0]["text"],
    ]
    assert texts == [result.outputs[0].text] * 3


def test_label_scores_are_steered(server, llm):
    (output,) = run(llm, IDS, greedy(1, logprob_token_ids=[7], steering=Steering(VECTOR, 1))).outputs
    (found,) = server.post("/generative_scoring", steering=[EDIT], **SCORED)["data"]
    assert found["score"] == pytest.approx(math.exp(output.logprobs[0][7].logprob))


def test_pooling_gives_layers_that_unembed_reads(server, llm):
    (result,) = llm.embed([IDS], pooling_params=PoolingParams(hidden_layers=[1], steering=[Steering(VECTOR, 1)]))
    (found,) = server.post("/v1/embeddings", input=IDS, hidden_layers=[1], steering=[EDIT])["data"]
    assert (found["embedding"], found["hidden_states"]) == (
        result.outputs.embedding,
        result.outputs.hidden_states.tolist(),
    )
    logits = server.post("/unembed", states=found["hidden_states"], norm=True)["logits"]
    assert logits == llm.unembed(result.outputs.hidden_states, norm=True).tolist()


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (COMPLETE, {"steering": [EDIT | {"layer": 7}]}, "steering's layer"),
        (COMPLETE, {"steering": [EDIT | {"vector": wire(VECTOR * math.nan)}]}, "steering's vector holds NaN"),
        (COMPLETE, {"steering": [EDIT | {"vector": "print(1)"}]}, "steering"),
        (COMPLETE, {"steering": [EDIT | {"strength": 2}]}, "strength"),
        (COMPLETE, {"latent_steps": 1, "latent_input": "lambda state, logits: state"}, "latent_input"),
        (COMPLETE, {"guidance_scale": 2, "negative_prompt": {"parts": []}}, "negative_prompt must be"),
        (COMPLETE, {"attention_layers": [0] * 40, "max_tokens": 600}, "attention_layers would hold up to"),
        ("/v1/embeddings", {"input": IDS, "hidden_layers": [0], "encoding_format": "bytes"}, "hidden_layers"),
        ("/score", {"text_1": "a", "text_2": "b", "hidden_layers": [0]}, "hidden_layers"),
        ("/v1/responses", {"input": "a", "attention_layers": [0]}, "attention_layers"),
        ("/v1/responses", {"input": "a", "hidden_states": "last"}, "hidden_states"),
        ("/v1/embeddings", {"input": "a", "latent_steps": 1}, "latent_steps"),
        ("/generative_scoring", SCORED | {"guidance_scale": 2}, "guidance_scale"),
        ("/pause", {"mode": "keep"}, "takes no body"),
        ("/reset_prefix_cache?all=1", {}, "all"),
        ("/unembed", {"states": [1.0]}, "states must be of shape"),
        ("/load_weights", {"weights": {"model.norm.weight": [1.0]}}, "model.norm.weight must have the shape"),
        ("/sleep?level=3", {}, "level"),
        ("/wake_up?tags=all", {}, "tags"),
        ("/pause?mode=later", {}, "mode"),
        ("/pause?clear=false", {}, "clear"),
    ],
)
def test_bad_input_gets_a_400_that_names_it(server, route, fields, cause):
    reply = server.send(route, **fields | ({"prompt": IDS} if route == COMPLETE else {}))
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_control_routes_need_the_flag_and_a_key(server):
    with pytest.raises(ValueError, match="needs --api-key"):
        ServerArgs(enable_control_routes=True)
    for route in ("/load_weights", "/sleep", "/wake_up", "/pause", "/resume", "/reset_prefix_cache"):
        assert server.send(route, headers={}).status_code == 401


def test_a_request_waits_through_a_pause_and_sleep_for_the_new_weights(server, reference):
    model = copy.deepcopy(reference)
    model.lm_head.weight.neg_()
    assert server.post("/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    assert server.send("/sleep?level=2").status_code == 200
    assert [server.ask("/is_paused"), server.ask("/is_sleeping")] == [True, True]
    assert server.send("/unembed", states=VECTOR.tolist()).status_code == 503
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.post, COMPLETE, prompt=IDS, **GREEDY)
        assert server.post("/load_weights", weights={"lm_head.weight": wire(model.lm_head.weight)}) == {
            "loaded": ["lm_head.weight"]
        }
        for route in ("/wake_up?tags=weights&tags=kv_cache", "/reset_prefix_cache", "/resume"):
            assert not waiting.done()
            assert server.send(route).status_code == 200
        assert waiting.result()["choices"][0]["token_ids"] == reference_greedy(model, IDS, 4)
    server.post("/load_weights", weights={"lm_head.weight": wire(reference.lm_head.weight.data)})
