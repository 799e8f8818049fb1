"""The replies of the routes that embed, classify and score."""

from typing import Any, Literal

from pydantic import BaseModel

from spanwise.server.api_reference.generation_replies import DatedReply, Tensor, Usage


class ListReply(DatedReply):
    object: Literal["list"]
    """The kind of reply."""
    usage: Usage
    """How many tokens were read."""


class Row(BaseModel):
    index: int
    """Which of the inputs it is for, from 0."""


class StatesRow(Row):
    hidden_states: Tensor | None = None
    """With `hidden_layers`: nested lists, or base64 of a .npy file."""


class Embedding(StatesRow):
    object: Literal["embedding"]
    """The kind of item."""
    embedding: list[float] | list[list[float]] | str
    """The vector, as numbers or base64. With `late_chunking_params`, one for each chunk."""
    late_chunking: dict[str, Any] | None = None
    """With `late_chunking_params`: its `chunks` have the `token_range` and the `char_range` of each vector."""


class EmbeddingReply(ListReply):
    data: list[Embedding]
    """One item for each input."""


class CohereEmbedReply(BaseModel):
    id: str
    """The response's id."""
    response_type: Literal["embeddings_by_type"]
    """The kind of reply."""
    embeddings: dict[str, list[list[float] | str]]
    """For each of the `embedding_types`, a vector for each text."""
    texts: list[str]
    """The texts that were embedded."""
    meta: dict[str, Any]
    """`billed_units.input_tokens` is how many tokens were read."""


class Pooled(StatesRow):
    object: Literal["pooling"]
    """The kind of item."""
    data: Tensor
    """The task's tensor, as nested lists or base64. A token task gives a row for each position."""
    labels: list[str] | None = None
    """From a token classifier: the likeliest label of each position."""
    offsets: list[tuple[int, int] | None] | None = None
    """From a token classifier: where each position starts and ends in the text. A special token's is null."""
    entities: list[dict[str, Any]] | None = None
    """From a token classifier: the entities, as Transformers' token-classification pipeline gives them."""


class PoolingReply(ListReply):
    data: list[Pooled]
    """One item for each input."""


class Classification(StatesRow):
    label: str
    """The likeliest class."""
    probs: list[float]
    """Each class's probability, or its logit if `use_activation` is false."""
    num_classes: int
    """The length of `probs`."""


class ClassifyReply(ListReply):
    data: list[Classification]
    """One item for each input."""


class Score(Row):
    object: Literal["score"]
    """The kind of item."""
    score: float
    """Higher is a better match. On /generative_scoring, it is the probability of the first label."""


class ScoreReply(ListReply):
    data: list[Score]
    """One item for each pair, in the request's order."""


class RankedDocument(Row):
    document: dict[str, str | None] | None = None
    """With `return_documents`: its `text`, which is null if it was sent as token ids or embeddings."""
    relevance_score: float
    """Higher is more relevant."""


class RerankReply(ListReply):
    results: list[RankedDocument]
    """The documents, best first."""
