"""The engine's state for one request: its sequences, its timings and its outputs."""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from spanwise.core.sequence import Sequence
from spanwise.engine.entities import Tagger
from spanwise.lora.request import LoRARequest
from spanwise.outputs import LateChunkingMetadata, Output, PoolingOutput, PoolingRequestOutput, RequestMetrics
from spanwise.pooling_params import PoolingParams
from spanwise.readouts.hidden_states import HiddenStates
from spanwise.readouts.pooling import TensorReadout
from spanwise.utils.deferred_tensors import deferred_tensor


class Request(ABC):
    """One prompt and the sequences that run from it: `first`, which computes the prompt, and its forks."""

    params: Any

    def __init__(self, sequence: Sequence, lora_request: LoRARequest | None) -> None:
        self.lora_request = lora_request
        self.id, self.first, self.sequences = sequence.request_id, sequence, [sequence]
        self.prompt = sequence.prompt
        """The prompt as the caller gave it, with no latent steps."""
        self.open = {sequence}
        """The sequences whose end has not yet been reported."""
        self.unqueued: list[Sequence] = []
        """Forks that have not yet been added to the scheduler."""
        self.metrics = RequestMetrics(arrival_time=time.time())
        self.generated = 0
        self.weights_version = 0
        """The `InputProcessor.weights_version` that the request's adapter was fitted to."""

    @property
    def num_cached_tokens(self) -> int:
        """How many of the prompt's positions were found in the prefix cache."""
        return self.first.num_cached or 0

    @property
    def is_cumulative(self) -> bool:
        """Whether each output holds everything so far, and so replaces the one before."""
        return False

    @abstractmethod
    def update(self, sequences: list[Sequence]) -> Output | None:
        """Processes what a step did to these sequences, and returns an output if one is due."""

    def add_fork(self, sequence: Sequence) -> None:
        self.sequences.append(sequence)
        self.open.add(sequence)
        self.unqueued.append(sequence)

    def end(self, reason: str, cause: int | str | None = None) -> list[Sequence]:
        """Finishes every unfinished sequence with this reason, and returns all those whose end is unreported."""
        for sequence in self.open:
            if sequence.finish_reason is None:
                sequence.finish(reason, cause)
        return sorted(self.open, key=lambda sequence: sequence.index)

    def _record_step(self, sequences: list[Sequence], tokens: int) -> None:
        """Updates the open sequences and the timings after a step that generated `tokens` tokens."""
        now, metrics = time.time(), self.metrics
        for sequence in sequences:
            if sequence.finish_reason is not None:
                self.open.discard(sequence)
        self.generated += tokens
        if tokens:
            metrics.first_token_time, metrics.last_token_time = metrics.first_token_time or now, now
        if not self.open:
            metrics.finished_time = now


class PoolingRequest(Request):
    """A request whose one output is a tensor that `readout` computes from the prompt's hidden states."""

    def __init__(
        self,
        sequence: Sequence,
        params: PoolingParams,
        readout: TensorReadout,
        lora_request: LoRARequest | None,
        tagger: Tagger | None = None,
        chunks: LateChunkingMetadata | None = None,
    ) -> None:
        super().__init__(sequence, lora_request)
        self.params, self.readout, self._tagger, self.chunks = params, readout, tagger, chunks

    def update(self, sequences: list[Sequence]) -> PoolingRequestOutput[PoolingOutput] | None:
        self._record_step(sequences, 0)
        if self.open:
            return None
        result = self.readout.result  # None if the request was aborted
        data = deferred_tensor(np.empty(0, np.float32) if result is None else result)
        output = PoolingOutput(data) if self._tagger is None or result is None else self._tagger.output(data)
        if (states := self.first.readout(HiddenStates)) and (layers := states.result()) is not None:
            output.hidden_states = deferred_tensor(layers)
        return PoolingRequestOutput(
            self.id, output, self.prompt.token_ids, self.num_cached_tokens, late_chunking=self.chunks
        )
