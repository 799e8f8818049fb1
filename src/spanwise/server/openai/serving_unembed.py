"""/unembed, which turns hidden states into logits."""

import math

from starlette.responses import Response

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.media.wire import decode_tensor
from spanwise.server.http import limits
from spanwise.server.http.json_writer import json_pieces
from spanwise.server.http.responses import AwaitedResponse, PiecesResponse
from spanwise.server.openai.choices import encoded_tensor
from spanwise.server.openai.protocol import UnembedBody
from spanwise.server.service import Service
from spanwise.utils import preparation


def unembed(service: Service, response_id: str, body: UnembedBody) -> Response:
    states, adapter = decode_tensor("states", body.states), service.adapters.find(body.model)
    if (values := math.prod(states.shape[:-1]) * service.parser.vocab_size) > limits.MAX_HIDDEN_VALUES:
        message = f"states would give {values} logits, and the limit is {limits.MAX_HIDDEN_VALUES}: send fewer rows."
        raise InvalidInputError(message, "states")
    preparation.hold(4 * (states.size + values), "states")

    async def respond() -> Response:
        with service.admitted(1):
            logits = await service.llm.unembed_array(states, body.norm, lora_request=adapter)
        return PiecesResponse(json_pieces({"logits": encoded_tensor(logits, body.encoding_format)}))

    return AwaitedResponse(respond)
