"""For each route: its section of /docs, an example that it answers, and what it replies with."""

import base64
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from spanwise.prompts.media.wire import npy_chunks
from spanwise.server.api_reference import generation_replies as generation
from spanwise.server.api_reference import other_replies as other
from spanwise.server.api_reference import pooling_replies as pooling
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.scene_protocol import SceneReply
from spanwise.server.openapi import ExampleModel

EVENTS = {"text/event-stream": "With `stream`: server-sent events, each with a piece of the reply as JSON."}
LINES = {"application/x-ndjson": "With `stream`: JSON lines, each with all of the reply so far."}
BYTES = {"application/octet-stream": 'With an `encoding_format` of "bytes" or "bytes_only": the values, row by row.'}
SUCCESS = {"text/plain": "A sentence that says that it was done."}
PRITHVI_BANDS = 6  # for the example of a scene, on a server that has no such model


class Operation(NamedTuple):
    example: Json | None = None
    """A body that a model of the right kind answers as it is. It has no `model`, so that it fits any server."""
    replies: tuple[type[BaseModel], ...] = ()
    """The forms of its JSON reply."""
    other_replies: Mapping[str, str] = {}
    """Describes the replies that are not JSON, by media type."""
    note: str = ""
    parameters: tuple[Json, ...] = ()
    named_examples: Mapping[str, Json] = {}
    """Several bodies to choose from, in place of `example`. /docs opens on the first."""


def sections(model: ExampleModel) -> dict[str, dict[str, Operation]]:
    """The operations of each section, by method and path."""
    return {
        "Generation": _generation(),
        "Embedding, classifying and scoring": _pooling(model),
        "Tokens": _tokens(model.hidden_size),
        "Models and adapters": _models(model.name),
        "Status": _status(),
        "SageMaker": _sagemaker(),
        "Control": _control(),
    }


def _asking(question: str = "Name three colours.") -> list[Json]:
    return [{"role": "user", "content": question}]


def _generation() -> dict[str, Operation]:
    chat, completion = {"messages": _asking(), "max_tokens": 32}, {"prompt": "The sky is", "max_tokens": 16}
    batch = chat | {"messages": [_asking(), _asking("Name three rivers.")]}
    labels = {"query": "Is it a colour? ", "items": ["Red", "Dog"], "label_token_ids": [50, 51]}
    return {
        "POST /v1/chat/completions": Operation(chat, (generation.ChatReply,), EVENTS),
        "POST /v1/chat/completions/batch": Operation(batch, (generation.ChatReply,)),
        "POST /v1/completions": Operation(completion, (generation.CompletionReply,), EVENTS),
        "POST /v1/responses": Operation(
            {"input": "Name three colours.", "max_output_tokens": 32}, (generation.ResponsesReply,), EVENTS
        ),
        "POST /v1/messages": Operation(chat, (generation.MessagesReply,), EVENTS),
        "POST /generate": Operation(completion, (generation.GenerateReply,), LINES),
        "POST /generative_scoring": Operation(
            labels,
            (pooling.ScoreReply,),
            note="The example's label ids are arbitrary: /tokenize gives those of your own labels.",
        ),
    }


def _pooling(model: ExampleModel) -> dict[str, Operation]:
    query, texts = "Why is the road closed?", ["Cats sleep a lot.", "A flood closed the road."]
    score = Operation({"text_1": query, "text_2": texts}, (pooling.ScoreReply,))
    rerank = Operation({"query": query, "documents": texts}, (pooling.RerankReply,))
    text: dict[str, Json] = {"Text": {"input": texts[0]}}
    scene = {"Scene": _scene(model.scene_bands or PRITHVI_BANDS)} if find_spec("rasterio") else {}
    return {
        "POST /v1/embeddings": Operation({"input": texts}, (pooling.EmbeddingReply,), BYTES),
        "POST /v2/embed": Operation({"texts": texts}, (pooling.CohereEmbedReply,)),
        "POST /classify": Operation({"input": texts}, (pooling.ClassifyReply,), note="It needs a classifier."),
        "POST /pooling": Operation(
            replies=(pooling.PoolingReply, SceneReply),
            other_replies=BYTES,
            note="It takes text as `input` or, for a Prithvi model, a GeoTIFF in base64 as `data`.",
            named_examples=scene | text if model.takes_scenes else text | scene,
        ),
        **dict.fromkeys(("POST /score", "POST /v1/score"), score),
        **dict.fromkeys(("POST /rerank", "POST /v1/rerank", "POST /v2/rerank"), rerank),
    }


def _scene(bands: int) -> Json:
    """A body with a tiny GeoTIFF, whose every pixel has a reflectance of 0.1."""
    import rasterio

    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
    with rasterio.MemoryFile() as memory:
        with memory.open("GTiff", width=16, height=16, count=bands, dtype="uint16", compress="lzw", **place) as file:
            file.write(np.full((bands, 16, 16), 1000, np.uint16))
        return {"data": {"data": base64.b64encode(memory.read()).decode(), "data_format": "b64_json"}}


def _tokens(hidden_size: int) -> dict[str, Operation]:
    state = base64.b64encode(b"".join(npy_chunks(np.ones((1, hidden_size), np.float32)))).decode()
    return {
        "POST /tokenize": Operation({"prompt": "The sky is", "return_token_strs": True}, (other.TokenizeReply,)),
        "POST /detokenize": Operation({"tokens": [50, 51, 52]}, (other.DetokenizeReply,)),
        "POST /v1/messages/count_tokens": Operation({"messages": _asking()}, (other.CountTokensReply,)),
        "GET /tokenizer_info": Operation(
            replies=(other.TokenizerInfo,),
            parameters=(_option("model", "Whose tokenizer is meant, among several models.", type="string"),),
        ),
        "POST /unembed": Operation(
            {"encoding_format": "base64", "states": state},
            (other.UnembedReply,),
            note="The example is one state of ones, as base64 of a .npy file. "
            "Real states come from a completion's `hidden_states`.",
        ),
    }


ADAPTER, ADAPTER_PATH = "my-adapter", "./my-adapter"
ADAPTER_NOTE = "The server needs `--allow-runtime-lora-updating`."
LOADING_NOTE = (
    ADAPTER_NOTE + " Replace the example's path with that of your adapter. Among several models, add `model`."
)


def _models(model: str) -> dict[str, Operation]:
    return {
        "GET /v1/models": Operation(replies=(other.ModelList,)),
        "GET /v1/models/{name}": Operation(
            replies=(other.ModelCard,), parameters=(_name("An `id` that /v1/models lists.", model),)
        ),
        "POST /v1/load_lora_adapter": Operation(
            {"lora_name": ADAPTER, "lora_path": ADAPTER_PATH}, other_replies=SUCCESS, note=LOADING_NOTE
        ),
        "POST /v1/unload_lora_adapter": Operation({"lora_name": ADAPTER}, other_replies=SUCCESS, note=ADAPTER_NOTE),
    }


def _status() -> dict[str, Operation]:
    return {
        **dict.fromkeys(("GET /health", "GET /ping", "POST /ping"), Operation()),
        "GET /load": Operation(replies=(other.LoadReply,)),
        "GET /version": Operation(replies=(other.VersionReply,)),
        "GET /metrics": Operation(other_replies={"text/plain": "Prometheus's text format, with vLLM's names."}),
    }


def _sagemaker() -> dict[str, Operation]:
    generated = (generation.ChatReply, generation.CompletionReply)
    pooled = (pooling.EmbeddingReply, pooling.ClassifyReply, pooling.PoolingReply, SceneReply)
    return {
        "POST /invocations": Operation(
            {"input": "Cats sleep a lot."},
            (*generated, *pooled, pooling.ScoreReply, pooling.RerankReply),
            EVENTS | BYTES,
            "It takes the body of /v1/chat/completions, /v1/completions, /v1/embeddings, /classify, /pooling, /score "
            "or /rerank, and replies as that route does.",
        ),
        "POST /adapters": Operation({"name": ADAPTER, "src": ADAPTER_PATH}, other_replies=SUCCESS, note=LOADING_NOTE),
        "DELETE /adapters/{name}": Operation(
            other_replies=SUCCESS, note=ADAPTER_NOTE, parameters=(_name("The adapter's name.", ADAPTER),)
        ),
    }


def _control() -> dict[str, Operation]:
    modes, mode = ["abort", "wait", "keep"], "Whether open requests are aborted, waited for, or kept for later."
    level = "1 frees the KV cache and a GPU's weights. 2 frees all weights, so replaced ones must be sent again."
    tags = {"type": "array", "items": {"type": "string", "enum": ["weights", "kv_cache"]}}
    model = _option("model", "Which model is meant. It is needed if there are several.", type="string")
    by_query = {
        "POST /sleep": Operation(
            parameters=(
                _option("level", level, type="integer", enum=[1, 2], default=1),
                _option("mode", mode, type="string", enum=modes, default="keep"),
            )
        ),
        "POST /wake_up": Operation(parameters=(_option("tags", "What to wake. The default is both.", **tags),)),
        "GET /is_sleeping": Operation(replies=(other.IsSleepingReply,)),
        "POST /pause": Operation(
            replies=(other.StatusReply,),
            parameters=(
                _option("mode", mode, type="string", enum=modes, default="abort"),
                _option("clear_cache", "Whether to reset the prefix cache.", type="boolean", default=True),
                _option("wait_for_inflight_requests", "Deprecated alias of `mode=wait`.", type="boolean"),
            ),
        ),
        "POST /resume": Operation(replies=(other.StatusReply,)),
        "GET /is_paused": Operation(replies=(other.IsPausedReply,)),
        "POST /reset_prefix_cache": Operation(
            replies=(other.ResetReply,),
            parameters=(
                _option("reset_running_requests", "Has running requests compute their prompts again.", type="boolean"),
                _option("reset_external", "Has no effect, as there is no external cache.", type="boolean"),
            ),
        ),
    }
    note = "The example has no tensors, so that it changes nothing. Among several models, add `model`."
    return {
        "POST /load_weights": Operation({"weights": {}}, (other.LoadWeightsReply,), note=note),
        **{key: own._replace(parameters=(*own.parameters, model)) for key, own in by_query.items()},
    }


def _name(description: str, example: str) -> Json:
    place = {"name": "name", "in": "path", "required": True}
    return place | {"description": description, "schema": {"type": "string"}, "example": example}


def _option(name: str, description: str, **schema: Any) -> Json:
    return {"name": name, "in": "query", "description": description, "schema": schema}
