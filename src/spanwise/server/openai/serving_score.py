"""/score and /rerank."""

from collections.abc import Callable

from starlette.responses import Response

from spanwise.engine.scoring import Scoring
from spanwise.pooling_params import SCORE_OPTIONS, PoolingParams
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.pooling_inputs import items_of, prompts_of
from spanwise.server.openai.pooling_protocol import RerankBody, ScoreBody, ScoringFields
from spanwise.server.openai.request_builder import check_template_allowed
from spanwise.server.openai.serving_pooling import PoolingResponse, Results
from spanwise.server.service import Service
from spanwise.utils import checks


def score(service: Service, response_id: str, body: ScoreBody) -> Response:
    def items(scores: list[float]) -> Json:
        return {"data": [{"index": at, "object": "score", "score": value} for at, value in enumerate(scores)]}

    queries = prompts_of(service, body, "text_1", "Query", items_of("text_1", body.text_1))
    documents = prompts_of(service, body, "text_2", "Document", items_of("text_2", body.text_2))
    return _response(service, response_id, body, queries, documents, items)


def rerank(service: Service, response_id: str, body: RerankBody) -> Response:
    queries = prompts_of(service, body, "query", "Query", items_of("query", body.query))
    documents = prompts_of(service, body, "documents", "Document", items_of("documents", body.documents))
    if len(queries) != 1:
        raise checks.refusal("query", f"query holds {len(queries)} queries", "send one, or use /score")

    def result(at: int, score: float) -> Json:
        document = {"document": {"text": documents[at].get("prompt")}} if body.return_documents else {}
        return {"index": at, **document, "relevance_score": score}

    def ranking(scores: list[float]) -> Json:
        order = sorted(range(len(scores)), key=lambda at: -scores[at])[: body.top_n or None]
        return {"results": [result(at, scores[at]) for at in order]}

    return _response(service, response_id, body, queries, documents, ranking)


def _response(
    service: Service,
    response_id: str,
    body: ScoringFields,
    queries: list[Json],
    documents: list[Json],
    fields: Callable[[list[float]], Json],
) -> Response:
    check_template_allowed(service, body.chat_template)
    scoring = Scoring([service.input_processor.pooler_for(service.adapters.find(body.model))], queries, documents)
    params = PoolingParams(task=scoring.task, extra_kwargs={name: getattr(body, name) for name in SCORE_OPTIONS})

    def combined(results: Results) -> Json:
        return fields([result.outputs.score for result in scoring.combine(results)])

    return PoolingResponse(service, response_id, body, scoring.prompts, params, combined)
