"""A request is a group of sequences, and the outputs made from them."""

import time
from dataclasses import replace

from spanwise.core.outputs import Logprob, RequestMetrics, RequestOutput
from spanwise.core.sampling_params import RequestOutputKind, SamplingParams
from spanwise.core.sequence import Sequence
from spanwise.engine.choice import Choice, LogprobWriter
from spanwise.engine.detokenizer import Detokenizer
from spanwise.readouts.prompt_scores import PromptScorer


class Request:
    def __init__(self, sequence: Sequence, params: SamplingParams, detokenizer: Detokenizer | None) -> None:
        self.id, self.first, self.params = sequence.request_id, sequence, params
        self.metrics = RequestMetrics(arrival_time=time.time())
        self._detokenizer = detokenizer
        self._choices = {0: Choice(sequence, params, detokenizer)}
        self.open = {sequence}
        """Its sequences whose end has not been reported."""
        self.generated = 0
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._sent = False

    @property
    def choices(self) -> list[Choice]:
        return list(self._choices.values())

    def add_fork(self, sequence: Sequence) -> None:
        self._choices[sequence.index] = Choice(sequence, self.params, self._detokenizer)
        self.open.add(sequence)

    def end(self, reason: str, cause: int | str | None = None) -> list[Sequence]:
        """Finishes every sequence that has not, those never forked included, and gives all the open ones."""
        for index in range(self.params.n):
            if index not in self._choices:
                self.add_fork(Sequence(self.first.prompt, [], self.id, index, arrival=self.first.arrival))
        for sequence in self.open:
            if sequence.finish_reason is None:
                sequence.finish(reason, cause)
        return sorted(self.open, key=lambda sequence: sequence.index)

    def update(self, sequences: list[Sequence]) -> RequestOutput | None:
        """Takes in what a step did to these sequences, and gives an output if one is due."""
        choices = [self._choices[sequence.index] for sequence in sequences]
        tokens = sum(len(choice.sequence.output_ids) - choice.taken for choice in choices)
        changed = [choice for choice in choices if choice.advance()]
        self.generated += tokens
        self.open.difference_update(sequence for sequence in sequences if sequence.finish_reason is not None)
        self._note_times(tokens > 0)
        kind = self.params.output_kind
        if not changed or (kind is RequestOutputKind.FINAL_ONLY and self.open):
            return None
        is_delta, is_first = kind is RequestOutputKind.DELTA, not self._sent
        if is_first:
            self._sent, self.prompt_logprobs = True, self._write_prompt_logprobs()
        return RequestOutput(
            request_id=self.id,
            prompt=self.first.prompt.text,
            prompt_token_ids=self.first.prompt.token_ids,
            prompt_logprobs=self.prompt_logprobs if is_first or not is_delta else None,
            outputs=[choice.output() for choice in (changed if is_delta else self._choices.values())],
            finished=not self.open,
            metrics=replace(self.metrics),
            num_cached_tokens=self.first.cached or 0,
        )

    def _note_times(self, has_token: bool) -> None:
        now, metrics = time.time(), self.metrics
        if has_token:
            metrics.first_token_time, metrics.last_token_time = metrics.first_token_time or now, now
        if not self.open:
            metrics.finished_time = now

    def _write_prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        scorer, ids = self.first.readout(PromptScorer), self.first.prompt.token_ids
        if scorer is None or len(scorer.scores) < len(ids):
            return None
        writer, entries = LogprobWriter(self._detokenizer), list[dict[int, Logprob] | None]()
        for token, scores in zip(ids, scorer.scores, strict=True):
            if scores is None:
                writer.advance(token)
            entries.append(None if scores is None else writer.entry(scores))
        return entries
