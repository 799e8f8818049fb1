"""/pooling and /classify, and the responses that the other pooling routes build on."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from spanwise.core.errors import unsupported
from spanwise.engine.request import PoolingRequest
from spanwise.outputs import PoolingOutput, PoolingRequestOutput
from spanwise.pooling_params import PoolingParams
from spanwise.prompts.batches import item_name, naming_item
from spanwise.server.http.json_writer import NUMBERS_PER_PIECE, Json, array, base64_json, items, tensor_json
from spanwise.server.http.responses import PiecesResponse
from spanwise.server.openai.choices import encoded_tensor
from spanwise.server.openai.pooling_inputs import inputs_of, tokenization_of
from spanwise.server.openai.pooling_protocol import ClassifyBody, PoolingBody, PoolingFields, TensorsBody
from spanwise.server.openai.request_builder import steering_of
from spanwise.server.openai.response_size import claim_pooling_memory
from spanwise.server.openai.serving_engine import EngineResponse
from spanwise.server.openai.serving_scenes import SceneResponse
from spanwise.server.service import Service
from spanwise.utils import checks
from spanwise.utils.narrow_floats import BFLOAT16, FP8_E4M3, FP8_E5M2, from_float32

Results = list[PoolingRequestOutput[PoolingOutput]]
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
    "fp8_e4m3": FP8_E4M3,
    "fp8_e5m2": FP8_E5M2,
}
USE_JSON = "set encoding_format to float or base64"


class PoolingResponse(EngineResponse[PoolingRequest]):
    """Runs a pooling task on each prompt. `fields` builds the part of the body that is particular to the route."""

    def __init__(
        self,
        service: Service,
        response_id: str,
        body: PoolingFields,
        prompts: list[Any],
        params: PoolingParams,
        fields: Callable[[Results], Json],
    ) -> None:
        if body.normalize is not None:
            raise unsupported("normalize", "send use_activation")
        shared = {name: getattr(body, name) for name in ("use_activation", "prompt_name", "skip_reading_prefix_cache")}
        params, requests = PoolingParams.of(params, steering=steering_of(service, body.steering), **shared), []
        options = body.priority, tokenization_of(service, body), service.adapters.find(body.model)
        self.names = [item_name(prompt, "Input", index) for index, prompt in enumerate(prompts)]
        for index, prompt in enumerate(prompts):
            request_id = service.request_id(response_id, index)
            with naming_item(self.names[index], len(prompts)):
                own = self.params_for(prompt, params)
                requests.append(service.input_processor.pooling_request(request_id, prompt, own, *options))
        claim_pooling_memory(requests, service.input_processor.shape.hidden_size)
        super().__init__(service, requests)
        self._id, self._fields, self._model = response_id, fields, service.adapters.served_name(body.model)

    def params_for(self, prompt: Any, params: PoolingParams) -> PoolingParams:
        return params

    def full_body(self, results: Results) -> Json:
        for name, result in zip(self.names, results, strict=True):
            with naming_item(name, len(results)):
                if not np.isfinite(result.outputs.array).all():
                    problem = "The result is not finite, as the input's values are too large"
                    raise checks.refusal("input", problem, "scale them down")
        tokens = sum(len(result.prompt_token_ids) for result in results)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        envelope = {"id": self._id, "object": "list", "created": int(time.time()), "model": self._model}
        return envelope | self._fields(results) | {"usage": usage}


class TensorsResponse(PoolingResponse):
    """Returns each prompt's tensor as JSON numbers, base64 or raw bytes, as `encoding_format` says."""

    def __init__(
        self,
        service: Service,
        response_id: str,
        body: TensorsBody,
        prompts: list[Json],
        params: PoolingParams,
        kind: str,
        key: str,
    ) -> None:
        def data(results: Results) -> Json:
            rows = (
                {"index": at, "object": kind, key: self._encoded(result.outputs.array), **_tags(result.outputs)}
                | _states(result.outputs, body.encoding_format)
                | self.row_fields(at)
                for at, result in enumerate(results)
            )
            return {"data": array(items(rows))}

        if body.hidden_layers is not None and body.encoding_format.startswith("bytes"):
            raise checks.refusal("hidden_layers", "hidden_layers cannot be returned as bytes", USE_JSON)
        params = PoolingParams.of(params, hidden_layers=body.hidden_layers)
        super().__init__(service, response_id, body, prompts, params, data)
        self._format = body

    def row_fields(self, index: int) -> Json:
        """What else a row of `data` holds."""
        return {}

    def respond(self, results: Results) -> Response:
        body = self._format
        if not body.encoding_format.startswith("bytes"):
            return super().respond(results)
        tensors, places, start = [result.outputs.array for result in results], [], 0
        for index, tensor in enumerate(tensors):
            end = start + tensor.size * DTYPES[body.embed_dtype].itemsize
            place, start = {"start": start, "end": end, "shape": list(tensor.shape)}, end
            places.append({"index": index, "embed_dtype": body.embed_dtype, "endianness": body.endianness, **place})
        metadata = json.dumps(self.full_body(results) | {"data": places})
        headers = {"metadata": metadata} if body.encoding_format == "bytes" else None
        pieces = (piece for tensor in tensors for piece in self._bytes(tensor))
        return PiecesResponse(pieces, "application/octet-stream", headers)

    def _encoded(self, tensor: NDArray[np.float32]) -> Any:
        return tensor_json(tensor) if self._format.encoding_format == "float" else base64_json(self._bytes(tensor))

    def _bytes(self, tensor: NDArray[np.float32]) -> Iterator[bytes]:
        dtype, flat = DTYPES[self._format.embed_dtype], tensor.reshape(-1)
        for start in range(0, len(flat), NUMBERS_PER_PIECE):
            rounded = from_float32(flat[start : start + NUMBERS_PER_PIECE], dtype)
            values = rounded.view(np.uint8).reshape(-1, dtype.itemsize)
            yield (values if self._format.endianness in ("native", sys.byteorder) else values[:, ::-1]).tobytes()


def pool(service: Service, response_id: str, body: PoolingBody) -> Response:
    if body.dimensions is not None:
        raise checks.refusal("dimensions", "/pooling does not take dimensions", "use /v1/embeddings")
    if body.data is not None:
        for field in (name for name in ("steering", "hidden_layers") if getattr(body, name) is not None):
            problem = f"{field} cannot be used on a scene, which is cut into many tiles"
            raise checks.refusal(field, problem, "send one tile's tensors as input")
        return SceneResponse(service, response_id, body, body.data)
    if body.aggregation_strategy is not None and body.encoding_format.startswith("bytes"):
        problem = "aggregation_strategy gives entities, which cannot be returned as bytes"
        raise checks.refusal("aggregation_strategy", problem, USE_JSON)
    params = PoolingParams(task=body.task, input_type=body.input_type, aggregation_strategy=body.aggregation_strategy)
    return TensorsResponse(service, response_id, body, inputs_of(service, body), params, "pooling", "data")


def classify(service: Service, response_id: str, body: ClassifyBody) -> Response:
    recipe = service.input_processor.pooler_for(service.adapters.find(body.model)).recipes.get("classify")
    labels = recipe.labels if recipe else ()

    def data(results: Results) -> Json:
        rows = (
            {"index": at, "label": labels[int(row.argmax())], "probs": row.tolist(), "num_classes": len(row)}
            | _states(results[at].outputs, "float")
            for at, row in enumerate(result.outputs.array for result in results)
        )
        return {"data": array(items(rows))}

    params = PoolingParams(task="classify", hidden_layers=body.hidden_layers)
    return PoolingResponse(service, response_id, body, inputs_of(service, body), params, data)


def _states(output: PoolingOutput, encoding_format: str) -> Json:
    states = encoded_tensor(output.hidden_states_array, encoding_format)
    return {} if states is None else {"hidden_states": states}


def _tags(output: PoolingOutput) -> Json:
    """What a token classifier gives beside its tensor."""
    return {name: value for name in ("labels", "offsets", "entities") if (value := getattr(output, name)) is not None}
