"""/score and /rerank."""

from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from spanwise.engine.scoring import Scoring
from spanwise.pooling_params import PoolingParams
from spanwise.prompts.media.wire import decode_tensor
from spanwise.prompts.parser import split_prompts
from spanwise.server.http import limits
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.pooling_protocol import PoolingFields, RerankBody, ScoreBody
from spanwise.server.openai.serving_pooling import PoolingResponse, Results
from spanwise.server.service import Service
from spanwise.utils import checks


def score(service: Service, response_id: str, body: ScoreBody) -> Response:
    def items(scores: list[float]) -> Json:
        return {"data": [{"index": at, "object": "score", "score": value} for at, value in enumerate(scores)]}

    return _response(service, response_id, body, _side("text_1", body.text_1), _side("text_2", body.text_2), items)


def rerank(service: Service, response_id: str, body: RerankBody) -> Response:
    queries, documents = _side("query", body.query), _side("documents", body.documents)
    if len(queries) != 1:
        raise checks.invalid("query", "one query", body.query)

    def ranking(scores: list[float]) -> Json:
        order = sorted(range(len(scores)), key=lambda at: -scores[at])[: body.top_n or None]
        return {
            "results": [
                {"index": at, "document": {"text": documents[at].get("prompt")}, "relevance_score": scores[at]}
                for at in order
            ]
        }

    return _response(service, response_id, body, queries, documents, ranking)


def _response(
    service: Service,
    response_id: str,
    body: PoolingFields,
    firsts: list[Json],
    seconds: list[Json],
    fields: Callable[[list[float]], Json],
) -> Response:
    salted = ([prompt | {"cache_salt": body.cache_salt} for prompt in side] for side in (firsts, seconds))
    scoring = Scoring(service.input_processor.pooler, *salted)

    def combined(results: Results) -> Json:
        return fields([result.outputs.score for result in scoring.combine(results)])

    return PoolingResponse(service, response_id, body, scoring.prompts, PoolingParams(task=scoring.task), combined)


def _side(field: str, value: Any) -> list[Json]:
    items = split_prompts(value) if isinstance(value, str | list | dict) else []
    if not 1 <= len(items) <= limits.MAX_POOLED_PROMPTS:
        raise checks.invalid(field, f"from 1 to {limits.MAX_POOLED_PROMPTS} texts", value)
    return [_prompt(field, item) for item in items]


def _prompt(field: str, item: Any) -> Json:
    if isinstance(item, list):
        return {"prompt_token_ids": item}
    if isinstance(item, dict) and (item.keys() & {"image", "content"} or item.keys() >= {"text", "prompt_embeds"}):
        raise checks.invalid(field, "text, token ids or prompt_embeds, one to an item", sorted(item))
    if isinstance(item, dict) and "prompt_embeds" in item:
        return {"prompt_embeds": decode_tensor("prompt_embeds", item["prompt_embeds"])}
    return {"prompt": checks.text(field, item.get("text") if isinstance(item, dict) else item)}
