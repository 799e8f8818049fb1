"""Scores query-document pairs: by a cross-encoder, by the cosine of two embeddings, or by late interaction."""

from typing import Any

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.loading.pooler import Pooler
from spanwise.outputs import PoolingOutput, PoolingRequestOutput, ScoringOutput, ScoringRequestOutput
from spanwise.prompts.parser import Pair
from spanwise.readouts.pooling import FINISHES


class Scoring:
    """The plan for scoring some pairs: run `prompts` with the pooling `task`, then pass the results to `combine`."""

    def __init__(self, pooler: Pooler, firsts: list[Any], seconds: list[Any]) -> None:
        if not firsts or not seconds or len(firsts) not in (1, len(seconds)):
            raise InvalidInputError(
                f"{len(firsts)} queries cannot be paired with {len(seconds)} documents: send one, or one each.",
                "documents",
            )
        classifier = pooler.model.classifier
        if classifier is not None and (len(classifier.labels) != 1 or not classifier.pooling):
            message = f"{pooler.name} has {len(classifier.labels)} labels, but scoring needs one: use classify."
            raise InvalidInputError(message, "model")
        self.pairs = len(seconds)
        if classifier is not None:
            self.task = "classify"
            self.prompts: list[Any] = [Pair(firsts[at % len(firsts)], second) for at, second in enumerate(seconds)]
        else:
            self.task, self.prompts = "token_embed" if pooler.late_interaction else "embed", [*firsts, *seconds]

    def for_prompts(self, values: list[Any]) -> list[Any]:
        """Expands a list with one value for each pair into a list with one for each of `prompts`."""
        return values[: len(self.prompts) - self.pairs] + values

    def combine(self, results: list[PoolingRequestOutput[PoolingOutput]]) -> list[ScoringRequestOutput]:
        """Turns the results of `prompts` into one score for each pair."""
        if self.task == "classify":
            return [ScoringRequestOutput.of(r, ScoringOutput(r.outputs.array.item())) for r in results]
        firsts, seconds = results[: -self.pairs], results[-self.pairs :]
        return [_max_sim(firsts[at % len(firsts)], second) for at, second in enumerate(seconds)]


def _max_sim(*pair: PoolingRequestOutput[PoolingOutput]) -> ScoringRequestOutput:
    """MaxSim: the sum, over the query's rows, of the best cosine with any of the document's rows.

    For two single embeddings, that is their cosine.
    """
    first, second = (FINISHES["normalise"](np.atleast_2d(r.outputs.array.astype(np.float64))) for r in pair)
    score = np.einsum("ik,jk->ij", first, second).max(1).sum()
    ids, cached = pair[0].prompt_token_ids + pair[1].prompt_token_ids, sum(r.num_cached_tokens for r in pair)
    return ScoringRequestOutput(pair[1].request_id, ScoringOutput(float(score)), ids, cached)
