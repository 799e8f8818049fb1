"""The pooling routes on real server processes, against the offline engine."""

import base64
import contextlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from torch.testing import assert_close

from tests.readouts.test_pooling import save
from tests.support import serving, tiny
from tests.support.scenes import PRITHVI, expected_chances, reflectances, write_scene
from tests.support.serving import COMPLETE, wire
from tests.support.tiny import load

MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Cats sleep a lot.", "A flood closed the road.", "The road is long."]
QUERY = "Why is the road closed?"
UNSUPPORTED = {
    **{"padding": "max_length", "late_chunking": True, "embedding_types": ["int8"], "step_tag_id": 1},
    **{"prompt_name": "absent", "task": "code.query", "input_type": "image", "instruction": "Find."},
    **{"chat_template": "{{ messages }}", "max_tokens_per_doc": 4, "aggregation_strategy": "first"},
}


def refusal(server, route, **body):
    reply = server.send(route, **body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def test_an_embedder():
    llm = load(MINILM)
    expected = torch.tensor([result.outputs.embedding for result in llm.embed(TEXTS)])
    with serving.serve(MINILM) as server:
        reply = server.client().embeddings.create(model=MINILM, input=TEXTS)
        assert_close(torch.tensor([item.embedding for item in reply.data]), expected)
        ids = [server.post("/tokenize", prompt=text)["tokens"] for text in TEXTS]
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        mixed = server.post("/v1/embeddings", prompt_embeds=wire(llm.embed_tokens(TEXTS[0])), input=ids[1:])
        assert_close(torch.tensor([item["embedding"] for item in mixed["data"]]), expected)

        raw = server.send(
            "/v1/embeddings", input=TEXTS, encoding_format="bytes", embed_dtype="float16", endianness="big"
        )
        last = json.loads(raw.headers["metadata"])["data"][-1]
        assert np.array_equal(np.frombuffer(raw.content[last["start"] : last["end"]], ">f2"), expected[-1].half())
        assert np.shape(server.post("/pooling", input=[[101]])["data"][0]["data"]) == (1, 384)
        scores = [item["score"] for item in server.post("/v1/score", queries=TEXTS[0], documents=TEXTS)["data"]]
        assert scores == pytest.approx((expected @ expected[0]).tolist(), abs=1e-6)

        assert (
            server.post("/v1/embeddings", input="river " * 300, truncate_prompt_tokens=-1)["usage"]["total_tokens"]
            == 256
        )
        assert "context length is 256 tokens" in refusal(server, "/v1/embeddings", input="river " * 300)
        assert refusal(server, "/v1/embeddings", input=["a", "river " * 300]).startswith("Input 1: This model's")
        assert refusal(server, "/pooling", input=[[5], [6], [10**6]]).startswith("Input 2: ")
        assert refusal(server, "/rerank", query="a", documents=["river " * 300, "b"]).startswith("Document 0: ")
        for options, kept in [({"truncate": "START"}, "river " * 254), ({"truncate": True}, "a " + "river " * 253)]:
            cut = server.post("/v1/embeddings", input="a " + "river " * 300, **options)
            assert cut["data"] == server.post("/v1/embeddings", input=kept)["data"]
        empty = server.post("/v1/embeddings", input=["a", ""], input_type="search_query", padding="do_not_pad")
        assert server.post("/v1/embeddings", input=["a", ""], prompt_name="query")["data"] == empty["data"]
        assert empty["data"][1]["embedding"] == pytest.approx(llm.embed([101, 102])[0].outputs.embedding, abs=1e-6)
        for name, value in UNSUPPORTED.items():
            assert name in refusal(server, "/v1/embeddings", input="a", **{name: value})
        assert "dimensions" in refusal(server, "/v1/embeddings", input="a", dimensions=8)
        assert "use_activation" in refusal(server, "/v1/embeddings", input="a", normalize=False)
        assert "multi_modal_data" in refusal(server, "/v1/embeddings", input="a", multi_modal_data={"image": "a"})
        assert "classify" in refusal(server, "/classify", input="a")
        assert "cannot generate" in refusal(server, COMPLETE, prompt="a")
        assert "Prithvi" in refusal(server, "/pooling", data={"data": "", "data_format": "b64_json"})
        server.assert_no_500("/pooling", "PoolingBody", input="a")
        server.assert_no_500("/score", "ScoreBody", text_1="a", text_2="b")
        server.wait_until_idle()


def test_a_cross_encoder():
    llm = load(CROSS_ENCODER)
    expected = [result.outputs.score for result in llm.score(QUERY, TEXTS)]
    documents = [
        {"prompt_embeds": wire(llm.embed_tokens(TEXTS[0], add_special_tokens=False))},
        {"text": TEXTS[1]},
        TEXTS[2],
    ]
    with serving.serve(CROSS_ENCODER, "--truncate-pooling-inputs") as server:
        assert [
            item["score"] for item in server.post("/score", text_1=QUERY, text_2=documents)["data"]
        ] == pytest.approx(expected)
        for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
            results = server.post(route, query=QUERY, documents=TEXTS, top_n=2)["results"]
            assert results == [
                {"index": at, "document": {"text": TEXTS[at]}, "relevance_score": pytest.approx(expected[at])}
                for at in (1, 2)
            ]
        limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 3, "return_documents": False}
        short = pytest.approx(llm.score("Why is", "A flood closed")[0].outputs.score)
        cut = server.post("/v2/rerank", query=QUERY, documents=TEXTS[1:2], **limits)
        assert cut["results"] == [{"index": 0, "relevance_score": short}]
        long = {"query": QUERY, "documents": ["a", "river " * 600]}
        by_default, asked = server.post("/rerank", **long), server.post("/rerank", truncate_prompt_tokens=512, **long)
        assert by_default["results"] == asked["results"]
        assert refusal(server, "/rerank", truncation=False, **long).startswith("Document 1: This model's maximum")
        for name, value in {"rank_fields": ["title"], "instruction": "Judge.", "chat_template": "{{ 1 }}"}.items():
            assert name in refusal(server, "/rerank", query="a", documents=["b"], **{name: value})
        (item,) = server.post("/classify", input=QUERY)["data"]
        assert item == {"index": 0, "label": "LABEL_0", "probs": llm.classify(QUERY)[0].outputs.probs, "num_classes": 1}
        assert "2 queries" in refusal(server, "/score", data_1=TEXTS[:2], data_2=TEXTS)
        server.assert_no_500("/rerank", "RerankBody", query="a", documents=["b"])
        server.assert_no_500("/classify", "ClassifyBody", input="a")


def test_a_token_classifier(tmp_path):
    save(tmp_path, "bert", "token", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    tiny.save_tokenizer(tmp_path, tiny.byte_level_tokenizer())
    expected = load(tmp_path).encode(tiny.STORY, aggregation_strategy="max")[0].outputs
    with serving.serve(tmp_path) as server:
        (item,) = server.post("/pooling", input=tiny.STORY, aggregation_strategy="max")["data"]
    assert_close(torch.tensor(item["data"]), expected.data)
    assert item["labels"] == expected.labels
    assert item["offsets"] == [each and list(each) for each in expected.offsets]
    assert item["entities"] == expected.entities != []


@contextlib.contextmanager
def mock_site(host, answer):
    """A loopback site. `answer` gives a path's status, location and body."""
    visits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            status, location, body = answer(self.path)
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer((host, 0), Handler) as site:
        threading.Thread(target=site.serve_forever).start()
        try:
            yield f"http://{host}:{site.server_port}", visits
        finally:
            site.shutdown()


def tensors_message(**tensors):
    part = {"type": "image_embeds", "image_embeds": {name: wire(value) for name, value in tensors.items()}}
    return {"messages": [{"role": "user", "content": [part]}], "encoding_format": "base64"}


def test_prithvi_tensors_and_closed_sources(tmp_path):
    tiles = [
        {"pixel_values": torch.randn(6, 96, 64).half(), "location_coords": torch.rand(1, 2).half()} for _ in range(4)
    ]
    expected = load(PRITHVI).encode([{"multi_modal_data": tile} for tile in tiles])
    with serving.serve(f"--model={PRITHVI}", "--task", "embed") as server, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda tile: server.post("/pooling", **tensors_message(**tile)), tiles)
        for reply, result in zip(replies, expected, strict=True):
            logits = np.frombuffer(base64.b64decode(reply["data"][0]["data"]), np.float32).reshape(1, 2, 96, 64)
            np.testing.assert_allclose(logits, result.outputs.data, atol=1e-5)
        assert "6 bands" in refusal(server, "/pooling", **tensors_message(pixel_values=torch.zeros(5, 32, 32)))
        for unsafe in (torch.zeros(6, 32, 32).to_sparse(), torch.zeros(1).expand(6, 512, 512)):
            assert "pixel_values" in refusal(server, "/pooling", **tensors_message(pixel_values=unsafe))
        assert "no tokenizer" in refusal(server, "/pooling", input="text")
        assert "no tokenizer" in refusal(server, "/pooling", messages=[{"role": "user", "content": "text"}])
        server.assert_no_500("/pooling", "PoolingBody", **tensors_message(pixel_values=torch.zeros(6, 8, 8)))

        scene = write_scene(tmp_path / "scene.tif", reflectances(9, 9), np.zeros((9, 9), bool))
        with mock_site("127.0.0.1", lambda path: (200, "", b"")) as (url, visits):
            for data, flag in (
                ({"data": str(scene), "data_format": "path"}, "--allowed-local-media-path"),
                ({"data": url, "data_format": "url"}, "--allowed-media-domains"),
                ({"data": "", "data_format": "b64_json", "out_data_format": "path"}, "--allowed-output-path"),
            ):
                assert flag in refusal(server, "/pooling", data=data)
        assert not visits


def test_scenes_from_the_sources_that_the_operator_opened(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    values, gaps = reflectances(150, 100), np.zeros((150, 100), bool)
    gaps[:5] = True
    content = write_scene(inside / "scene.tif", values, gaps, nodata=0).read_bytes()
    (tmp_path / "outside.tif").write_bytes(content)
    (inside / "loop").symlink_to("loop")
    (inside / "link.tif").symlink_to(tmp_path / "outside.tif")
    water = expected_chances(values, gaps, tile=512)[1]
    flags = [
        "--allowed-local-media-path",
        inside,
        "--allowed-output-path",
        inside,
        "--allowed-media-domains",
        "127.0.0.1",
    ]

    def answer(path):
        return {"/moved": (302, "/scene", b""), "/away": (302, denied, b""), "/scene": (200, "", content)}.get(
            path, (404, "", b"")
        )

    with (
        serving.serve(PRITHVI, *flags) as server,
        mock_site("127.0.0.2", answer) as (denied, denied_visits),
        mock_site("127.0.0.1", answer) as (url, _),
    ):
        uploaded = {"data": base64.b64encode(content).decode(), "data_format": "b64_json"}
        written = base64.b64decode(server.post("/pooling", data=uploaded)["data"]["data"])
        with rasterio.MemoryFile(written) as memory, memory.open() as mask:
            assert (mask.nodata, mask.crs.to_epsg(), mask.profile["compress"]) == (0, 32631, "lzw")
            clear = abs(water - 0.5) > 1e-3
            assert np.array_equal(mask.read(1)[clear], (255 * ((water > 0.5) & ~gaps))[clear])
        for data in (
            {"data": str(inside / "scene.tif"), "data_format": "path"},
            {"data": url + "/moved", "data_format": "url"},
        ):
            path = Path(server.post("/pooling", data=data | {"out_data_format": "path"})["data"]["data"])
            assert (path.parent, path.read_bytes()) == (inside, written)

        for data, named in (
            ({"data": str(inside / "link.tif"), "data_format": "path"}, "may not use"),
            ({"data": "loop", "data_format": "path"}, "data"),
            (uploaded | {"out_data_format": "path", "out_path": "a" * 300}, "out_path"),
            ({"data": "../outside.tif", "data_format": "path"}, "may not use"),
            (uploaded | {"out_data_format": "path", "out_path": str(tmp_path)}, "may not use"),
            ({"data": url + "/away", "data_format": "url"}, "--allowed-media-domains"),
            ({"data": url + "/absent", "data_format": "url"}, "404"),
            (uploaded | {"data": uploaded["data"][:4000]}, "GeoTIFF"),
            (uploaded | {"indices": [0, 1]}, "indices"),
        ):
            assert named in refusal(server, "/pooling", data=data)
        assert not denied_visits


def test_an_encoder_is_healthy_in_the_middle_of_a_step(tmp_path, monkeypatch):
    save(tmp_path)
    with load(tmp_path, skip_tokenizer_init=True) as llm:
        engine, complaints = llm._engine, []
        execute = engine.runner.execute
        monkeypatch.setattr(
            engine.runner, "execute", lambda step: complaints.append(engine.watchdog.stall_message) or execute(step)
        )
        llm.embed([[5, 6, 7]])
    assert complaints == [None]
