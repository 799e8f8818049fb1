"""The results that `LLM` and `AsyncLLM` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from spanwise.lora.request import LoRARequest
from spanwise.utils.deferred_tensors import deferred_tensor, field_array, tensor_field
from spanwise.utils.lazy_imports import torch


@dataclass(slots=True)
class Logprob:
    """A token's log probability at one position, and its rank there: 1 for the most likely token."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class RequestMetrics:
    """The times of a request's events, in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class SamplingMask:
    """For each generated token, the ids that it was drawn from."""

    token_ids: list[list[int]]


@tensor_field("attentions")
@tensor_field("hidden_states")
@dataclass
class CompletionOutput:
    """One of the `n` completions of a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    """One of "stop", "length", "abort" and "error", or None until the completion finishes."""
    stop_reason: int | str | None = None
    """The stop string, the stop token id, or the cause of an error. None for the end-of-sequence token."""
    hidden_states: torch.Tensor | None = None
    """`[positions, hidden size]` for "all" and `[hidden size]` for "last". `hidden_layers` adds a first axis."""
    message: dict[str, Any] | None = None
    """The reply as OpenAI's chat API gives it, with `reasoning` and `tool_calls`. `LLM.chat(parse=True)` sets it."""
    attentions: torch.Tensor | None = None
    """`[layers, heads, positions, positions]`, for `attention_layers`. `attention_last` keeps the last rows."""
    sampling_mask: SamplingMask | None = None
    """Set if the engine has `return_sampling_mask`."""

    @property
    def attentions_array(self) -> NDArray[np.float32] | None:
        """`attentions` as a NumPy array. Reading it does not import PyTorch."""
        return field_array(self, "attentions")

    @property
    def hidden_states_array(self) -> NDArray[np.float32] | None:
        """`hidden_states` as a NumPy array. Reading it does not import PyTorch."""
        return field_array(self, "hidden_states")

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The result of a generation request, or one update of a streamed request."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int | None]
    """None where a position came from an embedding or an image."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0


@tensor_field("hidden_states")
@dataclass
class _WithHiddenStates:
    hidden_states: torch.Tensor | None = field(default=None, repr=False, kw_only=True)
    """`[layers, positions, hidden size]`, for `PoolingParams.hidden_layers`."""

    @property
    def hidden_states_array(self) -> NDArray[np.float32] | None:
        """`hidden_states` as a NumPy array. Reading it does not import PyTorch."""
        return field_array(self, "hidden_states")


@tensor_field("data")
@dataclass
class PoolingOutput(_WithHiddenStates):
    """The result of a pooling task: `[width]`, or `[tokens, width]` for a token-level task."""

    data: torch.Tensor
    labels: list[str] | None = field(default=None, repr=False)
    """From a token classifier: the likeliest label at each position."""
    offsets: list[tuple[int, int] | None] | None = field(default=None, repr=False)
    """If its prompt was text: the characters `[start, end)` of each position, or None for an added special token."""
    entities: list[dict[str, Any]] | None = field(default=None, repr=False)
    """If its prompt was text: the entities, as Transformers' token-classification pipeline gives them."""

    @property
    def array(self) -> NDArray[np.float32]:
        """`data` as a NumPy array. Reading it does not import PyTorch."""
        return cast(NDArray[np.float32], field_array(self, "data"))


@dataclass
class EmbeddingOutput(_WithHiddenStates):
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput(_WithHiddenStates):
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class LateChunk:
    """Both ranges are `[start, end)`. A chunk has no characters if it holds none of the prompt's own text."""

    token_range: tuple[int, int]
    char_range: tuple[int, int] | None


@dataclass
class LateChunkingMetadata:
    chunk_size: int
    input_tokens: int
    chunks: list[LateChunk]


Pooled = TypeVar("Pooled")


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int | None]
    num_cached_tokens: int = 0
    finished: bool = True
    late_chunking: LateChunkingMetadata | None = field(default=None, repr=False)

    @classmethod
    def of(cls, result: PoolingRequestOutput[PoolingOutput], outputs: Pooled) -> Self:
        """A copy of `result` with other `outputs`, which take its hidden states."""
        if isinstance(outputs, _WithHiddenStates) and (states := result.outputs.hidden_states_array) is not None:
            outputs.hidden_states = deferred_tensor(states)
        return cls(result.request_id, outputs, result.prompt_token_ids, result.num_cached_tokens)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]): ...


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]): ...


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]): ...


Output = RequestOutput | PoolingRequestOutput[PoolingOutput]
