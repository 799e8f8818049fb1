"""Ways that inference engines go wrong, where no feature's own tests look."""

import ast
import asyncio
import base64
import contextlib
import hmac
import json
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from starlette.testclient import TestClient

import spanwise
from spanwise import AsyncEngineArgs, LoRARequest, SamplingParams
from spanwise.engine.engine import Engine
from spanwise.prompts.parser import PromptParser
from spanwise.readouts.grammars import Grammars
from spanwise.server.app import build_app
from spanwise.server.options import ServerArgs
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.registry import start_models
from spanwise.utils import machine
from tests.models.test_vision import GLM, asking, noise, saved, url_part
from tests.server.test_server_pooling import mock_site
from tests.support import tiny
from tests.support.serving import CHAT, COMPLETE, strict_json, wait_for, wire
from tests.support.tiny import greedy, load, random_ids, run, seeded, tokens, trace

IDS = random_ids(48)
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


@contextlib.contextmanager
def served(model, server=None, **options):
    """The application in this process. Whatever the test did, it must end idle and usable."""
    engine_args = AsyncEngineArgs(model, **{"dtype": "float32", "kv_cache_memory_bytes": 8 << 20} | options)
    with (
        start_models([(engine_args, ServerArgs(**server or {}))], ProcessorRegistry([])) as registry,
        TestClient(build_app(registry), headers={"Authorization": "Bearer key"}) as client,
    ):
        yield client
        engine = registry.models[0].llm._background.engine
        wait_for(lambda: not (engine.requests or engine.scheduler.pool.held or registry.admission.open_requests))
        assert post(client, COMPLETE, prompt=[5], **GREEDY)["usage"]["completion_tokens"] == 4


def post(client, route, status=200, **body):
    reply = client.post(route, json=body)
    assert reply.status_code == status, reply.text
    return strict_json(reply.content)


def seeing(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.mark.native
def test_embeddings_of_another_dtype_leave_the_weights_as_loaded(folder):
    llm = load(folder, enable_prefix_caching=False)
    before = trace(run(llm, IDS, greedy(logprobs=1)))
    for dtype in (torch.bfloat16, torch.float64):
        run(llm, llm.embed_tokens(IDS).to(dtype), greedy())
    assert trace(run(llm, IDS, greedy(logprobs=1))) == before


def test_a_vision_model_takes_a_texts_embeddings_beside_texts_and_images():
    glm, texts = load(GLM), ["The keeper", "A book of the weather"]
    alone = [tokens(run(glm, text, greedy())) for text in texts]
    assert alone[0] != alone[1]
    results = glm.generate([glm.embed_tokens(texts[0]), texts[1], glm.embed_tokens(texts[1]), asking()], greedy())
    assert [tokens(result) for result in results[:3]] == [alone[0], alone[1], alone[1]]


@pytest.mark.native
def test_prompts_that_take_different_positions_from_embeddings_match_their_cold_runs(llm, folder):
    rows, params = llm.embed_tokens(random_ids(48, seed=1)), greedy(logprobs=0)
    masks = [[position % 16 != gap for position in range(48)] for gap in (3, 4)]
    prompts = [{"prompt_embeds": rows, "prompt_token_ids": IDS, "prompt_is_token_ids": mask} for mask in masks]
    cold = [trace(run(load(folder), prompt, params)) for prompt in prompts]
    assert cold[0] != cold[1]
    results = [run(llm, prompt, params) for prompt in prompts * 2]
    assert [trace(result) for result in results] == cold * 2
    assert [result.num_cached_tokens for result in results] == [0, 0, 48, 48]


def test_penalties_skip_embedded_positions_in_a_batch_of_unequal_lengths(llm, reference):
    def expected(length, embedded):
        def penalise(output, logits):
            seen = list(set(IDS[embedded:length] + output))
            return logits.index_put([torch.tensor(seen, dtype=torch.long)], (logits / 3).minimum(logits * 3)[seen])

        return tiny.reference_greedy(reference, IDS[:length], 8, penalise)

    shapes = [(48, 40), (7, 7), (30, 5)]
    prompts = [{"parts": [llm.embed_tokens(IDS[:embedded]), IDS[embedded:length] or ""]} for length, embedded in shapes]
    results = llm.generate(prompts, greedy(repetition_penalty=3))
    assert [tokens(result) for result in results] == [expected(*shape) for shape in shapes]


def test_a_banned_tokens_logprob_is_the_floor_in_strict_json(folder):
    with served(folder, logprobs_mode="processed_logprobs") as client:
        body = {"prompt": IDS, "max_tokens": 1, "allowed_token_ids": [5], "logprob_token_ids": [5, 6], "logprobs": 0}
        (choice,) = post(client, COMPLETE, return_tokens_as_token_ids=True, **body)["choices"]
        assert choice["logprobs"]["top_logprobs"] == [{"token_id:5": 0, "token_id:6": -9999}]


@pytest.mark.native
def test_a_seed_holds_beside_requests_that_have_none(llm):
    alone = tokens(run(llm, IDS, seeded(20)))
    unseeded = SamplingParams(max_tokens=20, n=2)
    assert tokens(llm.generate([IDS] * 3, [unseeded, seeded(20), unseeded])[1]) == alone


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True], ids=["in prefill", "queued"])
def test_a_client_that_leaves_before_its_first_token_stops_the_work(folder, monkeypatch, stream, queued):
    """The engine is held at its second step until the client has left."""
    steps, step, left = [], Engine.step, threading.Event()

    def held(engine):
        steps.append({sequence.request_id.split("-")[1] for sequence in engine.scheduler.running})
        if len(steps) >= 2:
            left.wait(60)
        return step(engine)

    async def ask(app, name, stays):
        body = {"prompt": random_ids(600), "n": 2, "max_tokens": 2, "stream": stream, "request_id": name}
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def receive():
            if incoming.empty() and not stays:
                await asyncio.to_thread(wait_for, lambda: len(steps) >= 2)
                return {"type": "http.disconnect"}
            return await incoming.get()

        scope = {"type": "http", "method": "POST", "path": COMPLETE, "query_string": b""}
        await app(scope | {"headers": [(b"content-type", b"application/json")]}, receive, asyncio.Queue().put)

    async def main(app):
        ahead = [asyncio.create_task(ask(app, "ahead", stays=True))] if queued else []
        await asyncio.to_thread(wait_for, lambda: steps or not queued)
        await ask(app, "leaver", stays=False)
        left.set()
        await asyncio.gather(*ahead)

    monkeypatch.setattr(Engine, "step", held)
    with served(folder, max_num_seqs=1, max_num_batched_tokens=16) as client:
        asyncio.run(main(client.app))
    assert sum("leaver" in running for running in steps) == (0 if queued else 1)


def test_an_exif_rotation_is_applied_on_every_route(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    (tmp_path / "photo.jpg").write_bytes(data := saved(noise(40, 24), "JPEG", exif=exif))
    stored = Image.fromarray(np.array(Image.open(tmp_path / "photo.jpg")))
    glm = load(GLM, allowed_local_media_path=str(tmp_path), allowed_media_domains=["127.0.0.1"])

    def first_score(source):
        kind = "image_url" if isinstance(source, str) else "image_pil"
        output = glm.chat(seeing({"type": kind, kind: source}), greedy(1, logprobs=0), use_tqdm=False)[0].outputs[0]
        return output.cumulative_logprob

    shown = first_score(Image.fromarray(np.rot90(stored, -1)))
    assert first_score(stored) != shown
    with mock_site("127.0.0.1", lambda path: (200, "", data)) as (url, _):
        sources = [url, url_part(data)["image_url"]["url"], (tmp_path / "photo.jpg").as_uri()]
        for source in (*sources, data, Image.open(tmp_path / "photo.jpg")):
            assert first_score(source) == pytest.approx(shown, abs=1e-6)


def test_a_vision_chat_over_http_has_the_offline_ids():
    messages = [{"role": "system", "content": "Be brief"}, *seeing(url_part(saved(noise(9, 9))))]
    expected = load(GLM).chat(messages, greedy(0), use_tqdm=False)[0].prompt_token_ids
    with served(GLM) as client:
        reply = post(client, CHAT, messages=messages, max_tokens=1, return_token_ids=True)
    assert reply["prompt_token_ids"] == expected
    assert expected.count(expected[0]) == 1


def test_an_image_is_encoded_again_for_new_tower_weights_under_the_same_name(tmp_path):
    weights = {name: tensor for path in GLM.glob("*.safetensors") for name, tensor in load_file(path).items()}
    name = next(name for name in weights if name.endswith("fc2.weight"))
    shapes = {"lora_A": (2, weights[name].shape[1]), "lora_B": (len(weights[name]), 2)}
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')

    def state(llm):
        result = run(llm, asking(), greedy(1, hidden_states="last"), lora_request=LoRARequest("same", 1, tmp_path))
        return result.outputs[0].hidden_states

    warm, states = load(GLM), []
    for seed in (1, 2):
        torch.manual_seed(seed)
        stem = "base_model.model." + name.removesuffix("weight")
        halves = {f"{stem}{half}.weight": torch.randn(shape) for half, shape in shapes.items()}
        save_file(halves, tmp_path / "adapter_model.safetensors")
        states.append(state(warm))
    torch.testing.assert_close(states[1], state(load(GLM)), atol=1e-5, rtol=1e-5)
    assert not torch.allclose(*states, atol=1e-3)


def test_base64_embeddings_are_little_endian_float32_from_a_16_bit_model(folder, tmp_path):
    tiny.save_model(tmp_path, dtype=torch.bfloat16)
    with served(tmp_path, dtype="bfloat16", tokenizer=folder) as client:
        plain, encoded = (
            post(client, "/v1/embeddings", input="The keeper", encoding_format=form)["data"][0]["embedding"]
            for form in ("float", "base64")
        )
        assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == pytest.approx(plain, abs=1e-6)


def test_embeddings_read_every_prompt_shape_alike(folder, llm, tokenizer):
    texts = ["The keeper", "A book of the weather"]
    ids, expected = [tokenizer.encode(text) for text in texts], [r.outputs.embedding for r in llm.embed(texts)]
    with served(folder) as client:
        for shape, count in ((texts, 2), (ids, 2), (texts[0], 1), (ids[0], 1)):
            items = post(client, "/v1/embeddings", input=shape)["data"]
            assert [item["index"] for item in items] == list(range(count))
            np.testing.assert_allclose([item["embedding"] for item in items], expected[:count], atol=1e-6)


def test_a_mask_and_a_processor_that_ban_everything_together_send_no_banned_token(llm):
    def ban_five_later(output_ids, logits):
        return logits.index_fill(0, torch.tensor(5), -math.inf) if len(output_ids) == 2 else logits

    bad, good = llm.generate([IDS] * 2, [seeded(allowed_token_ids=[5], logits_processors=[ban_five_later]), seeded()])
    assert (tokens(bad), bad.outputs[0].finish_reason) == ([5, 5], "error")
    assert tokens(good) == tokens(run(llm, IDS, seeded()))


def test_tokens_that_print_alike_keep_their_own_scores_however_many_are_asked_for(folder, reference):
    expected = tiny.reference_logits(reference, IDS)[-1].log_softmax(0).sort(descending=True).values.tolist()
    with served(folder, max_logprobs=-1) as client:
        few, every = (
            post(client, COMPLETE, prompt=IDS, logprobs=top, **GREEDY)["choices"][0]["logprobs"]["top_logprobs"][0]
            for top in (2, tiny.VOCABULARY)
        )
    assert any(key.startswith("token_id:") for key in every)
    assert list(every.values()) == pytest.approx(expected, abs=2e-4)
    assert few == pytest.approx({key: every[key] for key in few}, abs=1e-6)


def test_the_operator_sets_the_cap_on_stop_strings(folder):
    """Some of lm-evaluation-harness's tasks have more than OpenAI allows."""
    with served(folder, {"max_stop_strings": 6}) as client:
        for route, field in ((CHAT, "stop"), ("/v1/messages", "stop_sequences")):
            body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
            post(client, route, **body | {field: list("abcdef")})
            message = post(client, route, 400, **body | {field: list("abcdefg")})["error"]["message"]
            assert message.startswith(f"{field} holds over 6")


def test_threads_follow_the_affinity_mask_and_count_a_core_once(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "CPU_ROOT", tmp_path)
    for name in ("SPANWISE_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "_cpu_quotas", list)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 5, 7})
    assert machine.thread_count() == 3
    for cpu, siblings in {2: "2,7", 7: "2,7", 5: "5,9"}.items():
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    assert (machine.thread_count(), machine.core_count()) == (2, 3)


def test_bad_images_and_their_tensors_are_refused_plainly_and_before_any_fetch():
    embeds = [torch.eye(128)[:18].to_sparse(), torch.zeros(1, 128).expand(10**9, 128)]
    parts = [{"type": "image_embeds", "image_embeds": wire(tensor)} for tensor in embeds]
    parts += [url_part(data) for data in (b"junk", saved(noise(64, 64))[:300], saved(noise(9, 9), "JPEG")[:30])]
    with (
        served(GLM, allowed_media_domains=["127.0.0.1"]) as client,
        mock_site("127.0.0.1", lambda path: (200, "", saved(noise(9, 9)))) as (url, visits),
    ):
        for part in parts:
            message = post(client, CHAT, 400, messages=seeing(part))["error"]["message"]
            assert "image" in message
            assert not any(leak in message for leak in ("0x", "Traceback", ".py"))
        assert "2 images" in post(client, CHAT, 400, messages=seeing(*[url_part(url)] * 2))["error"]["message"]
        assert not visits


def test_a_checkpoints_template_is_sandboxed(folder, tmp_path):
    tiny.save_tokenizer(tmp_path, tiny.byte_level_tokenizer(), chat_template="{{ messages.__class__.__name__ }}")
    with pytest.raises(ValueError, match="unsafe"):
        load(folder, tokenizer=tmp_path).chat([{"role": "user", "content": "a"}])


def test_health_answers_while_a_prompt_is_parsed_and_a_step_runs(folder, monkeypatch):
    entered, release = threading.Semaphore(0), threading.Semaphore(0)

    def holding(work):
        return lambda *arguments: (entered.release(), release.acquire(timeout=60), work(*arguments))[2]

    with served(folder) as client, ThreadPoolExecutor(2) as pool, monkeypatch.context() as patch:
        patch.setattr(PromptParser, "parse", holding(PromptParser.parse))
        patch.setattr(Engine, "step", holding(Engine.step))
        reply = pool.submit(post, client, COMPLETE, prompt=[5], max_tokens=1)
        for _ in range(2):
            assert entered.acquire(timeout=60)
            assert pool.submit(client.get, "/health").result(30).status_code == 200
            release.release()
        assert reply.result()["usage"]["completion_tokens"] == 1


def test_a_grammar_that_is_being_compiled_stalls_no_other_request(folder, monkeypatch):
    entered, release, build = threading.Event(), threading.Event(), Grammars._build

    def held(*arguments):
        if not entered.is_set():
            entered.set()
            release.wait(60)
        return build(*arguments)

    def ask(pattern):
        return post(client, COMPLETE, prompt="a", structured_outputs={"regex": pattern})["choices"][0]["text"]

    monkeypatch.setattr(Grammars, "_build", held)
    with served(folder) as client, ThreadPoolExecutor(2) as pool:
        slow = pool.submit(ask, "first")
        assert entered.wait(60)
        assert pool.submit(ask, "second").result(30) == "second"
        release.set()
        assert slow.result() == "first"


def test_the_caches_of_scores_and_images_are_bounded(monkeypatch):
    monkeypatch.setattr("spanwise.readouts.prompt_scores.MAX_KEPT_ENTRIES", 400)
    monkeypatch.setattr("spanwise.prompts.media.image_processor.KEPT_BYTES", 40_000)
    glm = load(GLM)
    glm.generate([asking(noise(9, 9, seed), tiny.STORY) for seed in range(12)], greedy(0, prompt_logprobs=0))
    input_processor = glm._engine.input_processor
    assert 0 < len(input_processor.score_cache._entries) <= 400 // 5
    assert 0 < len(input_processor.parser.image_processor._known) < 12


def test_images_with_equal_bytes_and_another_mode_share_nothing():
    glm, data = load(GLM), noise(8, 8).convert("RGBA").tobytes()
    results = [run(glm, asking(Image.frombytes(mode, (8, 8), data)), greedy(1)) for mode in ("RGBA", "CMYK", "RGBA")]
    assert [result.num_cached_tokens > 0 for result in results] == [False, False, True]


def test_every_key_is_compared_in_constant_time(folder, monkeypatch):
    compared, compare = [], hmac.compare_digest
    with served(folder, {"api_key": ["key", "a longer key"]}) as client:
        monkeypatch.setattr(hmac, "compare_digest", lambda *pair: (compared.extend(pair), compare(*pair))[1])
        assert client.get("/version").status_code == 200
        assert [len(value) for value in compared] == [32] * 4


@pytest.mark.parametrize("trusted", [False, True])
def test_code_that_a_checkpoint_names_is_not_imported(folder, tmp_path, trusted):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "theirs.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    names = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model", "AutoTokenizer": ["theirs.T", None]}
    for path in (model / "config.json", model / "tokenizer_config.json"):
        named = {"auto_map": names, "vision_config": {"auto_map": names}}
        path.write_text(json.dumps(json.loads(path.read_text()) | named))
    assert len(tokens(run(load(model, trust_remote_code=trusted), "a", greedy()))) == 8
    assert not (tmp_path / "imported").exists()


def test_no_guard_is_an_assert():
    """`python -O` would remove it."""
    for path in Path(spanwise.__file__).parent.rglob("*.py"):
        assert not any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(path.read_bytes()))), path
