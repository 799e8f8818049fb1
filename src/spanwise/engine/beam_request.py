"""Beam search. Each beam ends its step by proposing tokens, and the best proposals go on as forks."""

import itertools
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from spanwise.core.sequence import Sequence
from spanwise.engine.choice import Choice
from spanwise.engine.generation_request import GenerationRequest
from spanwise.readouts.beams import PROPOSED, Beam
from spanwise.readouts.sampling import NO_TOKEN, fail

SECONDS_PER_STEP = 0.1  # the most time a step spends on grammar masks, of which each child needs one

Selection = Generator[Future[bool], None, Sequence | None]


class BeamRequest(GenerationRequest):
    """A beam that proposes in an earlier step than the rest gives up its blocks, as any ended sequence does.

    Its forks resume through the prefix cache. So no beam waits while it holds blocks, and none can block another.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._live = self.choices
        self._ended: list[tuple[float, Choice]] = []
        """The best finished beams, best first, with their scores."""
        self._selection: Selection | None = None

    def _advance(self, sequences: list[Sequence]) -> list[Choice]:
        self.open.difference_update(sequence for sequence in sequences if sequence.finish_reason is not None)
        cut = next((sequence for sequence in sequences if sequence.finish_reason not in (None, PROPOSED)), None)
        if cut is None and not self.open:
            self._selection = self._selection or self._select()
            try:
                awaited = next(self._selection)
            except StopIteration as end:
                cut, self._selection = end.value, None
            except BaseException as error:  # such as from a processor's `clone`
                fail(cut := self._live[0].sequence, error)
            else:  # these beams stay queued with their blocks, and bring the request back when the wait is over
                for sequence in sequences:
                    sequence.finish_reason, sequence.waits_for = None, awaited
                self.open.update(sequences)
        if self.open:
            return []
        if cut is not None:
            for beam in self._live:
                beam.sequence.finish_reason, beam.sequence.stop_reason = cut.finish_reason, cut.stop_reason
                beam.advance()
        self._keep([choice for _, choice in self._ended] if cut is None else self._live)
        self.sequences = [choice.sequence for choice in self.choices]
        self._record_step([], sum(len(sequence.output_ids) for sequence in self.sequences))
        return self.choices

    def _select(self) -> Selection:
        """Starts the next beams, unless the search is over. Returns the sequence of a beam that failed, or None."""
        width, plan, ended = self.params.width, Beam.of(self.first).plan, self._ended
        length = len(self._live[0].sequence.output_ids) + 1
        proposals = [(candidate, beam) for beam in self._live for candidate in Beam.of(beam.sequence).candidates]
        proposals.sort(key=lambda proposal: -proposal[0].cumulative)
        live, parents, indices = list[Choice](), list[Sequence](), itertools.count(self._live[-1].sequence.index + 1)
        seconds = 0.0
        for candidate, parent in proposals:
            is_ending = candidate.token in plan.ending_ids
            if len(live) == width and not is_ending:
                continue
            score = self._score(candidate.cumulative, length, is_ending and candidate.token == plan.eos_id)
            if (is_ending or length == plan.max_tokens) and len(ended) == width and score <= ended[-1][0]:
                continue
            child = parent.fork((yield from Beam.branch(parent.sequence, candidate, next(indices))))
            child.advance()
            if (guide := Beam.of(child.sequence).guide) and (seconds := seconds + guide.seconds) > SECONDS_PER_STEP:
                (next_step := Future[bool]()).set_result(True)
                seconds = 0
                yield next_step
            if child.sequence.finish_reason == "error":
                return child.sequence
            if child.sequence.finish_reason is None:
                live.append(child)
                parents.append(parent.sequence)
            else:
                ended.append((score, child))
                ended.sort(key=lambda pair: -pair[0])
                del ended[width:]
        if not live and not ended:
            raise ValueError(NO_TOKEN)
        if live and self._can_improve(Beam.of(live[0].sequence), length):
            for beam, source in zip(live, parents, strict=True):  # which may have lost its blocks during a wait
                beam.sequence.share_blocks(source)
            self._live = live
            self.unqueued += [beam.sequence for beam in live]
            self.open.update(self.unqueued)
        return None

    def _score(self, cumulative: float, generated: int, ends_with_eos: bool = False) -> float:
        counts_prompt = self.params.length_norm == "total"
        length = len(self.prompt) + generated - ends_with_eos if counts_prompt else generated
        return float(cumulative / length**self.params.length_penalty)

    def _can_improve(self, best: Beam, length: int) -> bool:
        params = self.params
        if len(self._ended) < params.width:
            return True
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = best.plan.max_tokens
        return params.early_stopping is not True and self._score(best.cumulative, length) > self._ended[-1][0]
