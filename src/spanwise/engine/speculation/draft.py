"""Proposes draft tokens with a smaller model, which has a runner, a scheduler and blocks of its own."""

from dataclasses import replace

from spanwise.config import Capacity
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.core.readout import StepOutput
from spanwise.core.sequence import Sequence
from spanwise.core.span import Prompt, Tokens
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.speculation.config import SpeculativeConfig
from spanwise.engine.speculation.proposer import Proposer
from spanwise.loading.gguf.locating import names_gguf
from spanwise.loading.loader import LoadedModel, load_model
from spanwise.options import EngineArgs
from spanwise.readouts.sampling import Sampler
from spanwise.runner.runner import ModelRunner

SHARED_OPTIONS = ("download_dir", "hf_token", "skip_tokenizer_init", "dtype", "kv_cache_dtype", "device")


class DraftModelProposer(Proposer):
    """Each sequence has a draft sequence, made of those of its positions that have token ids."""

    def __init__(
        self, config: SpeculativeConfig, args: EngineArgs, target: LoadedModel, draft: LoadedModel, capacity: Capacity
    ) -> None:
        length = min(capacity.max_model_len, draft.shape.max_positions, config.max_model_len or capacity.max_model_len)
        blocks = min(
            capacity.max_tokens // capacity.block_size, config.disable_by_batch_size * -(-length // capacity.block_size)
        )
        own = replace(
            _draft_args(config, args),
            block_size=capacity.block_size,
            enable_prefix_caching=capacity.prefix_caching,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            max_num_seqs=capacity.max_num_seqs,
            max_model_len=length,
            num_gpu_blocks_override=blocks,
        )
        self._runner = ModelRunner(draft, own)
        self._capacity = self._runner.capacity
        self._vocab_size = min(draft.shape.vocab_size, target.shape.vocab_size)
        self.reset()

    def propose(self, wanted: dict[Sequence, int], scheduler: Scheduler) -> None:
        drafting = {draft: sequence for sequence in wanted if (draft := self._follow(sequence)) is not None}
        while drafting:
            step, stepped = self.scheduler.schedule()
            output = self._runner.execute(step)
            ready = [draft for draft in stepped if draft in drafting and draft.num_computed == len(draft)]
            tokens = self._draw([(draft, drafting[draft]) for draft in ready], output)
            # One that is still catching up has had its budget, and the target must not wait for more.
            goes_on = len(ready) == len(drafting)
            for draft, token in zip(ready, tokens, strict=True):
                sequence = drafting.pop(draft)
                if 0 <= token < self._vocab_size:
                    sequence.draft_ids.append(token)
                    if (
                        goes_on
                        and len(sequence.draft_ids) < wanted[sequence]
                        and len(draft) < self._capacity.max_model_len
                    ):
                        draft.output_ids.append(token)
                        drafting[draft] = sequence
            if not goes_on:
                break

    def forget(self, sequence: Sequence) -> None:
        if (known := self._drafts.pop(sequence, None)) is not None:
            self.scheduler.remove(known[0])

    def reset(self) -> None:
        self.scheduler = Scheduler(self._capacity)
        self._drafts: dict[Sequence, tuple[Sequence, int]] = {}
        """For each target sequence: its draft sequence, and how many of that one's output tokens are confirmed."""

    def _follow(self, sequence: Sequence) -> Sequence | None:
        """Brings a draft sequence up to date with its target, and returns it, or None if it would be too long."""
        if sequence not in self._drafts:
            ids = self._readable([token for token in sequence.prompt.token_ids if token is not None])
            prompt = Prompt((Tokens(tuple(ids)),) if ids else (), cache_salt=sequence.prompt.cache_salt)
            ranking = sequence.request_id, sequence.index, sequence.priority, sequence.arrival
            self._drafts[sequence] = Sequence(prompt, [], *ranking, reads_cache=sequence.reads_cache), 0
            self.scheduler.add(self._drafts[sequence][0])
        draft, agreed = self._drafts[sequence]
        if len(draft.prompt) + len(sequence.output_ids) > self._capacity.max_model_len:
            self.scheduler.remove(draft)
            return None
        for drafted, token in zip(draft.output_ids[agreed:], sequence.output_ids[agreed:], strict=False):
            if drafted != token:
                break
            agreed += 1
        self.scheduler.rewind(draft, len(draft.prompt) + agreed)
        draft.output_ids[agreed:] = self._readable(sequence.output_ids[agreed:])
        self._drafts[sequence] = draft, len(draft.output_ids)
        draft.num_confirmed = len(draft)
        return draft

    def _readable(self, ids: list[int]) -> list[int]:
        """Replaces ids that the draft model lacks with 0, as the target's LM head may be padded further."""
        return [token if token < self._vocab_size else 0 for token in ids]

    def _draw(self, pairs: list[tuple[Sequence, Sequence]], output: StepOutput) -> list[int]:
        """Draws with the target's own uniform numbers, so that the two pick alike wherever they predict alike."""
        if not pairs:
            return []
        draws = [Sampler.of(sequence).draw(sequence, len(sequence.draft_ids)) for _, sequence in pairs]
        states = output.hidden_states([(draft, range(len(draft) - 1, len(draft))) for draft, _ in pairs])
        return [token for rows, logits in output.logits(states) for token in output.kernels.sample(logits, draws[rows])]


def _draft_args(config: SpeculativeConfig, args: EngineArgs) -> EngineArgs:
    may_differ = args.load_format == "gguf" or names_gguf(str(config.model))
    return EngineArgs(
        str(config.model),
        revision=config.revision,
        load_format="auto" if may_differ and args.load_format != "dummy" else args.load_format,
        quantization=config.quantization,
        enforce_eager=config.enforce_eager or args.enforce_eager,
        limit_mm_per_prompt={"image": 0},  # it is shown only tokens
        **{name: getattr(args, name) for name in SHARED_OPTIONS},
    )


def load_draft(config: SpeculativeConfig, target_args: EngineArgs, target: LoadedModel) -> LoadedModel:
    args = _draft_args(config, target_args)
    try:
        draft = load_model(args)
    except CheckpointError:  # it needs no tokenizer of its own, and any other fault will come again
        draft = load_model(replace(args, skip_tokenizer_init=True))
    if not (draft.shape.causal and draft.model.lm_head is not None):
        message = f"The draft model {args.model} cannot generate text: name a decoder with an LM head."
        raise InvalidInputError(message, "speculative_config")
    if draft.tokenizer is None or target.tokenizer is None:
        agrees = draft.shape.vocab_size == target.shape.vocab_size
    else:
        agrees = draft.tokenizer.get_vocab() == target.tokenizer.get_vocab()
    if not agrees:
        raise InvalidInputError(
            f"The draft model {args.model} has another vocabulary than the target ({draft.shape.vocab_size} tokens "
            f'against {target.shape.vocab_size}): name one with the same tokenizer, or use the method "ngram".',
            "speculative_config",
        )
    return draft
