"""Which model suits a request that names none. One that was made for the task comes before one that can do it."""

from collections.abc import Callable
from typing import Any

from spanwise.server.abilities import Abilities, Purpose
from spanwise.server.openai import pooling_protocol, protocol


def _made_for(*tasks: str) -> Callable[[Abilities], bool]:
    return lambda model: model.tasks[0] in tasks and "text" in model.inputs


def _can(*tasks: str) -> Callable[[Abilities], bool]:
    return lambda model: any(task in model.tasks for task in tasks) and "text" in model.inputs


def _any(model: Abilities) -> bool:
    return True


_EMBEDS = _made_for("embed", "token_embed")

GENERATING = Purpose("generate text", (_made_for("generate"), _can("generate")))
EMBEDDING = Purpose("embed", (_made_for("embed"), _EMBEDS, _made_for("generate"), _can("embed")))
CLASSIFYING = Purpose("classify", (lambda model: len(model.labels) > 1, _can("classify")))
SCORING = Purpose("score pairs", (lambda model: len(model.labels) == 1, _EMBEDS, _made_for("generate")))
POOLING = Purpose("pool", (_made_for("embed", "token_embed", "classify", "token_classify"), _can("embed"), _any))
SEGMENTING = Purpose("segment a scene", (lambda model: "scene" in model.inputs,))
TOKENIZING = Purpose("read text", (_made_for("generate"), lambda model: "text" in model.inputs))

_BY_BODY: dict[type[protocol.Body], Purpose] = {
    **dict.fromkeys((protocol.GenerationBody, protocol.TranslatedBody), GENERATING),
    **dict.fromkeys((protocol.LabelScoresBody, protocol.UnembedBody), GENERATING),
    **dict.fromkeys((protocol.TokenizeBody, protocol.DetokenizeBody), TOKENIZING),
    **dict.fromkeys((pooling_protocol.EmbeddingBody, pooling_protocol.CohereEmbedBody), EMBEDDING),
    pooling_protocol.ClassifyBody: CLASSIFYING,
    pooling_protocol.ScoringFields: SCORING,
}


def purpose_of(body: protocol.Body) -> Purpose | None:
    """What a body needs of a model, or None if it changes a model, and so must name it."""
    if isinstance(body, pooling_protocol.PoolingBody):
        return _of_pooling(body.task, body.data is not None)
    if body.model_extra is not None:  # SageMaker's, which may be any other route's
        return _of_invocation({name: value for name, value in body if value is not None})
    return next((_BY_BODY[kind] for kind in type(body).__mro__ if kind in _BY_BODY), None)


def _of_pooling(task: Any, has_scene: bool) -> Purpose:
    if has_scene or task == "plugin":
        return SEGMENTING
    if task in ("embed", "token_embed", "classify", "token_classify"):
        embedders = EMBEDDING.preferences if task.endswith("embed") else ()
        return Purpose(f"do the task {task}", (_made_for(task), *embedders, _can(task), lambda own: task in own.tasks))
    return POOLING


def _of_invocation(fields: dict[str, Any]) -> Purpose:
    if fields.keys() & {"query", "text_1", "queries", "data_1"}:
        return SCORING
    if fields.keys() & {"data", "task", "input"}:
        return _of_pooling(fields.get("task"), "data" in fields)
    return Purpose("answer", (*GENERATING.preferences, *POOLING.preferences))
