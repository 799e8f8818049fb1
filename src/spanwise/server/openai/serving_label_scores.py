"""/generative_scoring, which scores each item by the chance that a language model follows it with a label."""

import math
import time
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.engine.generation_request import GenerationRequest
from spanwise.outputs import RequestOutput
from spanwise.prompts.parser import TokenizeOptions
from spanwise.server.http import limits
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.choices import clamped_logprob, unpacked
from spanwise.server.openai.protocol import GenerationBody, LabelScoresBody
from spanwise.server.openai.request_builder import generation_requests
from spanwise.server.openai.serving_engine import EngineResponse
from spanwise.server.service import Service
from spanwise.utils import checks, preparation

BYTES_PER_ID = 8


class LabelScoresResponse(EngineResponse[GenerationRequest]):
    def __init__(self, service: Service, response_id: str, body: LabelScoresBody) -> None:
        if (mode := service.llm.engine_args.logprobs_mode) != "raw_logprobs":
            message = f"/generative_scoring needs raw logprobs: start the server without --logprobs-mode {mode}."
            raise InvalidInputError(message, "logprobs_mode")
        if not isinstance(body.items, list) or not 1 <= len(body.items) <= limits.MAX_PROMPTS:
            raise checks.refusal(
                "items",
                "items is not a list, is empty or has too many",
                f"send from 1 to {limits.MAX_PROMPTS} texts or lists of token ids",
            )
        self._labels = list(checks.token_ids("label_token_ids", body.label_token_ids, service.parser.vocab_size))
        query, prompts = _ids(service, "query", body.query, body.add_special_tokens), []
        for given in body.items:
            item = _ids(service, "items", given, add_special_tokens=False)
            preparation.hold((len(query) + len(item)) * BYTES_PER_ID, "items")
            prompts.append({"prompt_token_ids": item + query if body.item_first else query + item})
        shared = {name: getattr(body, name) for name in ("model", "priority", "cache_salt", "steering")}
        sampling = GenerationBody(logprob_token_ids=self._labels, temperature=0, **shared)
        super().__init__(service, generation_requests(service, response_id, prompts, sampling, None, max_tokens=1))
        self._id, self._model = response_id, service.adapters.served_name(body.model)
        self._among_labels = body.apply_softmax

    def full_body(self, results: list[RequestOutput]) -> Json:
        data = [{"index": at, "object": "score", "score": self._score(result)} for at, result in enumerate(results)]
        prompt, generated = sum(len(request.prompt) for request in self.requests), len(results)
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        envelope = {"id": self._id, "object": "list", "created": int(time.time()), "model": self._model}
        return envelope | {"data": data, "usage": usage}

    def _score(self, result: RequestOutput) -> float:
        entry = unpacked((result.outputs[0].logprobs or [])[0], None)
        logprobs = [clamped_logprob(entry[label].logprob) for label in dict.fromkeys(self._labels)]
        if not self._among_labels:
            return math.exp(logprobs[0])
        best = max(logprobs)
        return math.exp(logprobs[0] - best) / sum(math.exp(logprob - best) for logprob in logprobs)


def _ids(service: Service, field: str, given: Any, add_special_tokens: bool) -> list[int | None]:
    if isinstance(given, list):
        return list(checks.token_ids(field, given, service.parser.vocab_size))
    if not checks.text(field, given):
        return [*service.parser.require_tokenizer(field).encode("", add_special_tokens=add_special_tokens)]
    return list(service.parser.parse(given, TokenizeOptions(add_special_tokens), max_tokens=1).token_ids)
