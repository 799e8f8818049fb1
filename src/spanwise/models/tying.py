"""Finds a decoder's embedding table and LM head, which a checkpoint may store once, twice or without the head."""

from dataclasses import replace

from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weights import Source, Weights
from spanwise.utils.logs import logger

HEAD = "lm_head.weight"
COMPARED_ROWS = 4096


def with_table(weights: Weights, table: str, head: str = HEAD) -> Weights:
    """A view that has a tied matrix under the name `table`, if it is stored only as `head`. Both are full names."""
    if table in weights.source or head not in weights.source:
        return weights
    weights.registry.aliases[table] = head
    return replace(weights, source=_Aliased(weights.source, table, head))


def stays_tied(weights: Weights, table: str, shape: tuple[int, ...], head: str = HEAD) -> bool:
    """Whether tied weights are one matrix. As in Transformers, they are not if both are stored and they differ."""
    if table not in weights.source or head not in weights.source:
        return True
    first, second = (weights.source.find(name, shape) for name in (table, head))
    if first.bits or second.bits:  # a quantised copy differs only by its rounding
        return True
    pieces = (slice(start, start + COMPARED_ROWS) for start in range(0, shape[0], COMPARED_ROWS))
    if all(first.rows(rows).read().tobytes() == second.rows(rows).read().tobytes() for rows in pieces):
        return True
    logger.warning("tie_word_embeddings is true, and %s differs from %s: each is used as it is stored.", head, table)
    return False


def lacks_head(weights: Weights, table: str, head: str = HEAD) -> bool:
    """Whether an untied checkpoint was saved with no LM head, as embedding models are. Dummy weights lack nothing."""
    if lacks := table in weights.source and head not in weights.source:
        logger.info("The checkpoint has no output layer, %s: it can embed, and cannot generate.", head)
    return lacks


class _Aliased:
    def __init__(self, source: Source, name: str, stored_as: str) -> None:
        self._source, self._name, self._stored_as = source, name, stored_as

    def __contains__(self, name: str) -> bool:
        return name == self._name or name in self._source

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        return self._source.find(self._stored_as if name == self._name else name, shape)
