"""Scores query-document pairs: by a cross-encoder, by the similarity of two embeddings, or by late interaction."""

from collections.abc import Callable
from typing import Any

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.dtypes import Array
from spanwise.loading.pooler import Pooler
from spanwise.outputs import PoolingOutput, PoolingRequestOutput, ScoringOutput, ScoringRequestOutput
from spanwise.prompts.batches import Pair, Side
from spanwise.readouts.pooling import POOLER_ACTIVATIONS
from spanwise.utils.logs import warn_once

# From a query's `[m, width]` and a document's `[n, width]` to `[m, n]`. The distances take single rows only.
SIMILARITIES: dict[str, Callable[[Array, Array], Array]] = {
    "cosine": lambda *pair: np.einsum("ik,jk->ij", *map(POOLER_ACTIVATIONS["normalise"], pair)),
    "dot": lambda *pair: np.einsum("ik,jk->ij", *pair),
    "euclidean": lambda first, second: -np.sqrt(np.square(first - second).sum(1, keepdims=True)),
    "manhattan": lambda first, second: -np.abs(first - second).sum(1, keepdims=True),
}
CHAT_MODEL_WARNING = (
    "%r is a language model with no scoring head, so pairs are scored by the cosine of its hidden states, which ranks "
    "poorly. Use a reranker or an embedding model. For Qwen3-Reranker, set classifier_from_token in hf_overrides."
)


class Scoring:
    """The plan for scoring some pairs: run `prompts` with the pooling `task`, then pass the results to `combine`."""

    def __init__(self, poolers: list[Pooler], firsts: list[Any], seconds: list[Any]) -> None:
        """`poolers` has the pooling tasks under each adapter that the pairs use."""
        if not firsts or not seconds or len(firsts) not in (1, len(seconds)):
            raise InvalidInputError(
                f"{len(firsts)} queries cannot be paired with {len(seconds)} documents: send one, or one each.",
                "documents",
            )
        pooler, *others = poolers
        is_cross_encoder = _is_cross_encoder(pooler)
        if any(_is_cross_encoder(other) != is_cross_encoder for other in others):
            message = "Some of these pairs would be scored by a classifier, and others by similarity: make two calls."
            raise InvalidInputError(message, "lora_request")
        self.pairs, self._similarity = len(seconds), "cosine" if pooler.late_interaction else pooler.similarity
        if is_cross_encoder:
            self.task, kind = "classify", "Pair" if len(firsts) > 1 else "Document"
            self.prompts: list[Any] = [
                Pair(firsts[at % len(firsts)], second, f"{kind} {at}") for at, second in enumerate(seconds)
            ]
            return
        if pooler.is_chat_model:
            warn_once(CHAT_MODEL_WARNING, pooler.name)
        self.task = "token_embed" if pooler.late_interaction else "embed"
        self.prompts = [Side(first, True, f"Query {at}") for at, first in enumerate(firsts)]
        self.prompts += [Side(second, False, f"Document {at}") for at, second in enumerate(seconds)]

    def for_prompts(self, values: list[Any]) -> list[Any]:
        """Expands a list with one value for each pair into a list with one for each of `prompts`."""
        return values[: len(self.prompts) - self.pairs] + values

    def combine(self, results: list[PoolingRequestOutput[PoolingOutput]]) -> list[ScoringRequestOutput]:
        """Turns the results of `prompts` into one score for each pair."""
        if self.task == "classify":
            return [ScoringRequestOutput.of(r, ScoringOutput(r.outputs.array.item())) for r in results]
        firsts, seconds = results[: -self.pairs], results[-self.pairs :]
        return [self._compare(firsts[at % len(firsts)], second) for at, second in enumerate(seconds)]

    def _compare(self, *pair: PoolingRequestOutput[PoolingOutput]) -> ScoringRequestOutput:
        """MaxSim: the sum, over the query's rows, of the best similarity with any of the document's rows.

        For two single embeddings, that is their similarity.
        """
        rows = (np.atleast_2d(result.outputs.array.astype(np.float64)) for result in pair)
        score = SIMILARITIES[self._similarity](*rows).max(1).sum()
        ids, cached = pair[0].prompt_token_ids + pair[1].prompt_token_ids, sum(r.num_cached_tokens for r in pair)
        return ScoringRequestOutput(pair[1].request_id, ScoringOutput(float(score)), ids, cached)


def _is_cross_encoder(pooler: Pooler) -> bool:
    """Whether the model has a classifier. Raises if that gives anything but one score for a pair."""
    head = pooler.recipes.get("classify") or pooler.recipes.get("token_classify")
    if head is not None and (head.width != 1 or "classify" not in pooler.recipes):
        raise InvalidInputError(f"{pooler.name} has {head.width} labels, but scoring needs one: use classify.", "model")
    return head is not None
