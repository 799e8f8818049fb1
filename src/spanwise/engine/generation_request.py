"""A request for generated text, which turns its sequences' tokens into `RequestOutput`s."""

from dataclasses import replace

from spanwise.core.sequence import Sequence
from spanwise.engine.choice import Choice
from spanwise.engine.detokenizer import Detokenizer
from spanwise.engine.logprobs import LogprobWriter
from spanwise.engine.request import Request
from spanwise.lora.request import LoRARequest
from spanwise.outputs import CompletionOutput, Logprob, RequestOutput
from spanwise.readouts.prompt_scores import PromptScorer
from spanwise.readouts.sampling import Sampler
from spanwise.sampling_params import RequestOutputKind, SamplingParams

FINAL_ONLY = RequestOutputKind.FINAL_ONLY  # an enum's attributes are slow to read


class GenerationRequest(Request):
    def __init__(
        self,
        sequence: Sequence,
        params: SamplingParams,
        detokenizer: Detokenizer | None,
        lora_request: LoRARequest | None = None,
        packs_logprobs: bool = False,
    ) -> None:
        """With `packs_logprobs`, each position's logprobs are a compact `PackedLogprobs` instead of a dictionary."""
        super().__init__(sequence, lora_request)
        self.params, self._detokenizer, self._packs = params, detokenizer, packs_logprobs
        self._choices = {0: Choice(sequence, params, detokenizer, packs_logprobs)}
        self._scorer, self._prompt_writer = sequence.readout(PromptScorer), LogprobWriter(detokenizer, packs_logprobs)
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.prompt_top = self._scorer.top if self._scorer else 0
        """How many of the most likely tokens are reported at each position of the prompt."""
        self._sent = False

    @property
    def is_cumulative(self) -> bool:
        return self.params.output_kind is RequestOutputKind.CUMULATIVE

    @property
    def choices(self) -> list[Choice]:
        return list(self._choices.values())

    def add_fork(self, sequence: Sequence) -> None:
        self._choices[sequence.index] = Choice(sequence, self.params, self._detokenizer, self._packs)
        super().add_fork(sequence)

    def end(self, reason: str, cause: int | str | None = None) -> list[Sequence]:
        for index in range(self.params.samples):  # samples that were never forked must end too
            if index not in self._choices:
                self.add_fork(Sequence(self.prompt, [], self.id, index, arrival=self.first.arrival))
        return super().end(reason, cause)

    def update(self, sequences: list[Sequence]) -> RequestOutput | None:
        if self._scorer is not None:
            self._write_prompt_logprobs(self._scorer)
        changed, kind = self._advance(sequences), self.params.output_kind
        if not changed or (self.open and (kind is FINAL_ONLY or self.params.is_ranked)):
            return None
        is_delta, is_first, self._sent = kind is RequestOutputKind.DELTA, not self._sent, True
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=self.prompt_logprobs if is_first or not is_delta else None,
            outputs=[choice.output() for choice in changed] if is_delta else self._all_outputs(),
            finished=not self.open,
            metrics=replace(self.metrics),
            lora_request=self.lora_request,
            num_cached_tokens=self.num_cached_tokens,
        )

    def _all_outputs(self) -> list[CompletionOutput]:
        """One output for each of the `n` samples, with empty ones for those that have not been forked yet."""
        outputs = [choice.output() for choice in self._choices.values()]
        unforked, is_scored = range(len(outputs), self.params.n if self.open else 0), outputs[0].logprobs is not None
        return outputs + [
            CompletionOutput(at, "", [], 0.0, []) if is_scored else CompletionOutput(at, "", []) for at in unforked
        ]

    def _advance(self, sequences: list[Sequence]) -> list[Choice]:
        """Processes these sequences' new tokens, and returns the choices that changed."""
        changed, tokens = [], 0
        for sequence in sequences:
            choice = self._choices[sequence.index]
            tokens += len(sequence.output_ids) - choice.num_processed
            if choice.advance():
                changed.append(choice)
            if sequence.finish_reason is not None and (sampler := sequence.readout(Sampler)):
                sampler.release()
                sequence.digests = []
        self._record_step(sequences, tokens)
        if self.open or not self.params.is_ranked:
            return changed
        # Aborted and failed choices sort first, or a failure could pass for a result.
        keys = {c: (c.sequence.finish_reason in ("stop", "length"), -c.cumulative_logprob) for c in self.choices}
        self._keep(sorted(keys, key=keys.__getitem__))
        return self.choices

    def _keep(self, ranked: list[Choice]) -> None:
        """Keeps the first `n` choices as the request's outputs, and renumbers them."""
        self._choices = dict(enumerate(ranked[: self.params.n]))
        for index, choice in self._choices.items():
            choice.index = index

    def _write_prompt_logprobs(self, scorer: PromptScorer) -> None:
        """Converts each prefill chunk's prompt logprobs as they come, so that no step converts a whole prompt's."""
        ids = self.prompt.token_ids
        for position, scores in scorer.scores.items():
            self._prompt_writer.write(ids[position], scores)
        scorer.scores.clear()
        if len(self._prompt_writer.entries) == len(ids):
            self.prompt_logprobs, self._scorer = self._prompt_writer.entries, None
