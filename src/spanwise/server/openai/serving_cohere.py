"""/v2/embed, which gives embeddings in Cohere's format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanwise.core.errors import InvalidInputError
from spanwise.pooling_params import PoolingParams
from spanwise.server.http.json_writer import Json, array, base64_json, items, tensor_json
from spanwise.server.openai.pooling_inputs import prompts_of
from spanwise.server.openai.pooling_protocol import CohereEmbedBody
from spanwise.server.openai.serving_pooling import PoolingResponse, Results
from spanwise.server.service import Service
from spanwise.utils import checks


class CohereEmbedResponse(PoolingResponse):
    def __init__(self, service: Service, response_id: str, body: CohereEmbedBody) -> None:
        if body.truncate is None:
            body.truncate = "END"
        if body.max_tokens is not None and body.truncate not in (False, "NONE"):
            body.truncate_prompt_tokens = body.max_tokens
        self._texts, self._kinds = _texts(body), list(dict.fromkeys(body.embedding_types))
        prompts = prompts_of(service, body, "texts", "Text", self._texts)
        params = PoolingParams(task="embed", dimensions=body.output_dimension, input_type=body.input_type)
        super().__init__(service, response_id, body, prompts, params, self._embeddings)
        if body.max_tokens is not None and max(len(request.prompt) for request in self.requests) > body.max_tokens:
            message = f'A text has over {body.max_tokens} tokens: raise max_tokens, or set truncate to "END".'
            raise InvalidInputError(message, "max_tokens")

    def full_body(self, results: Results) -> Json:
        whole = super().full_body(results)
        billed = {"input_tokens": whole["usage"]["prompt_tokens"], "image_tokens": 0}
        return {
            **{"id": whole["id"], "response_type": "embeddings_by_type", "embeddings": whole["embeddings"]},
            **{"texts": self._texts, "meta": {"api_version": {"version": "2"}, "billed_units": billed}},
        }

    def _embeddings(self, results: Results) -> Json:
        def rows(kind: str) -> Any:
            return array(items(_encoded(kind, result.outputs.array) for result in results))

        return {"embeddings": {kind: rows(kind) for kind in self._kinds}}


def _encoded(kind: str, row: NDArray[np.float32]) -> Any:
    if kind == "float":
        return tensor_json(row)
    if kind == "base64":
        return base64_json(iter([row.astype("<f4").tobytes()]))
    signs = np.packbits(row >= 0).astype(np.int16)
    return (signs - 128 if kind == "binary" else signs).tolist()


def _texts(body: CohereEmbedBody) -> list[str]:
    if (body.texts is None) == (body.inputs is None):
        raise checks.refusal("texts", "The body has both texts and inputs, or neither", "send one of them")
    return [_text(each) for each in body.inputs or ()] if body.texts is None else body.texts


def _text(given: Json) -> str:
    match given:
        case {"content": [{"type": "text", "text": str(text)}]}:
            return text
    raise checks.refusal(
        "inputs",
        "An item of inputs is not a single text part",
        "give each one text part, or send images to /v1/embeddings as messages",
    )
