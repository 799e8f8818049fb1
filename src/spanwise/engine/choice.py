"""The text, stop strings and logprobs of one of a request's `n` completions."""

import copy

from spanwise.core.sequence import Sequence
from spanwise.engine.detokenizer import Detokenizer, TextStream
from spanwise.engine.logprobs import LogprobWriter
from spanwise.engine.stop_strings import StopStrings
from spanwise.outputs import CompletionOutput, SamplingMask
from spanwise.readouts.attention_maps import AttentionMaps
from spanwise.readouts.hidden_states import HiddenStates
from spanwise.readouts.sampling import Sampler
from spanwise.sampling_params import RequestOutputKind, SamplingParams
from spanwise.utils.deferred_tensors import deferred_tensor


class Choice:
    """Detokenises one sequence incrementally, finishes it at a stop string, and builds its `CompletionOutput`."""

    def __init__(
        self, sequence: Sequence, params: SamplingParams, detokenizer: Detokenizer | None, packs_logprobs: bool
    ) -> None:
        self.sequence, self.index, self._sampler = sequence, sequence.index, Sampler.of(sequence)
        self._params, self._detokenizer = params, detokenizer
        self._stream = None if detokenizer is None else TextStream(detokenizer)
        self._stops = StopStrings(params)
        self._kept_ids = frozenset(params.keep_special_token_ids or ())
        self.text = ""
        reports = params.logprobs is not None or bool(params.logprob_token_ids)
        self._logprobs = LogprobWriter(detokenizer, packs_logprobs) if reports else None
        self.num_processed = self._sent_tokens = self._sent_text = 0

    @property
    def cumulative_logprob(self) -> float:
        return self._sampler.cumulative if self.num_processed else 0.0

    def fork(self, sequence: Sequence) -> "Choice":
        """A copy that continues with `sequence`, which is a fork of this choice's sequence."""
        other = copy.copy(self)
        other.sequence, other._stream, other._stops = sequence, copy.copy(self._stream), copy.copy(self._stops)
        other._sampler = Sampler.of(sequence)
        other._logprobs = self._logprobs and self._logprobs.fork()
        return other

    def advance(self) -> bool:
        """Processes the sequence's new tokens, which may finish it. Returns whether there is anything to report."""
        sequence, sampler = self.sequence, self._sampler
        new = sequence.output_ids[self.num_processed :]
        for token in new:
            scores = sampler.scores.pop(0) if sampler.scores else None
            if self._logprobs is not None:
                self._logprobs.write(token, scores)
            self.num_processed += 1
            self._add_text(token, sampler)
        if sequence.finish_reason is not None and self._stream is not None:
            self.text += self._stream.flush()
        return bool(new) or sequence.finish_reason is not None

    def output(self) -> CompletionOutput:
        """The completion so far or, when streaming deltas, what is new since the last call."""
        sequence, finished = self.sequence, self.sequence.finish_reason is not None
        end = len(self.text) if finished else self._stops.settled(self.text)
        first_token, first_character = self._sent_tokens, self._sent_text
        if self._params.output_kind is RequestOutputKind.DELTA:
            self._sent_tokens, self._sent_text = self.num_processed, end
        readout = sequence.readout(HiddenStates) if finished else None
        states = None if readout is None else readout.result()
        maps = sequence.readout(AttentionMaps) if finished else None
        attentions = None if maps is None else maps.result()
        is_scored = self._logprobs is not None or self._params.is_ranked
        return CompletionOutput(
            index=self.index,
            text=self.text[first_character:end],
            token_ids=sequence.output_ids[first_token:],
            cumulative_logprob=self.cumulative_logprob if is_scored else None,
            logprobs=None if self._logprobs is None else self._logprobs.entries[first_token:],
            finish_reason=sequence.finish_reason,
            stop_reason=sequence.stop_reason,
            hidden_states=None if states is None else deferred_tensor(states),
            attentions=None if attentions is None else deferred_tensor(attentions),
            sampling_mask=self._sampling_mask(first_token) if self.num_processed else None,
        )

    def _sampling_mask(self, first_token: int) -> SamplingMask | None:
        if not self._sampler.plan.reports_candidates:
            return None
        return SamplingMask([ids.tolist() for ids in self._sampler.candidate_ids[first_token : self.num_processed]])

    def _add_text(self, token: int, sampler: Sampler) -> None:
        params, sequence = self._params, self.sequence
        if self._stream is None or self._detokenizer is None:
            return
        special = self._detokenizer.special_ids
        is_skipped = params.skip_special_tokens and token in special and token not in self._kept_ids
        if is_skipped or (token in sampler.plan.ending_ids and not params.include_stop_str_in_output):
            return
        new = self._stream.add(token)
        if not params.spaces_between_special_tokens and self.num_processed > 1:
            new = new.removeprefix(" ") if {token, sequence.output_ids[self.num_processed - 2]} <= special else new
        self.text += new
        if params.stop and (found := self._stops.find(self.text, applies=self.num_processed > params.min_tokens)):
            self._stop_at(*found, sampler)

    def _stop_at(self, at: int, stop: str, sampler: Sampler) -> None:
        self.text = self.text[: at + len(stop) if self._params.include_stop_str_in_output else at]
        self._stream = None
        is_valid = sampler.guide is None or sampler.guide.accepts(self.text)
        self.sequence.finish("stop" if is_valid else "length", stop)
