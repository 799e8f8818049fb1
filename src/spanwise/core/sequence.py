"""The unit of scheduling."""

import hashlib
import itertools
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

from spanwise.core.edits import Edits
from spanwise.core.span import Prompt, Span, Tokens
from spanwise.lora.adapter import Adapter

if TYPE_CHECKING:
    from spanwise.core.readout import Readout
    from spanwise.kernels.buffer import Buffer

R = TypeVar("R", bound="Readout")
_ids = itertools.count()


@dataclass(eq=False)
class Sequence:
    """A prompt and its output so far. The first `num_computed` positions are in the cache; there are no phases."""

    prompt: Prompt
    readouts: list["Readout"]
    request_id: str = ""
    index: int = 0
    """The sequence's index within its request."""
    priority: int = 0
    arrival: int = 0
    reads_cache: bool = True
    causal: bool = True
    """False for an encoder, whose positions are computed in one step and need no blocks."""
    adapter: Adapter | None = None
    group: int = 0
    """Names the requests that one caller submitted together. Groups of one priority share the engine equally."""
    epoch: int = 0
    """The number of prefix cache resets before it arrived. Blocks are shared only within an epoch."""
    output_ids: list[int] = field(default_factory=list)
    draft_ids: list[int] = field(default_factory=list)
    """Tokens that may come next. A step computes those that it has room for, and they count only once accepted."""
    edits: Edits | None = None
    num_latent: int = 0
    """How many of the last positions of `prompt` are latent steps, which the model added to it."""
    companion: "Companion | None" = None

    id: int = field(default_factory=_ids.__next__)
    num_computed: int = 0
    num_confirmed: int | None = None
    """If set, the positions from here on may yet be rewound, as a draft sequence's are."""
    block_tables: list[Any] = field(default_factory=list)
    """One for each cache group, or none while it holds no blocks."""
    last_tables: tuple[list[Any], tuple[Any, ...]] = ([], ())
    """The block tables of its last step, as lists to compare and as the tuples that the step got."""
    digests: list[bytes] = field(default_factory=list)
    """The prefix cache's hashes of its leading blocks, as far as `digest` has computed them."""
    num_cached: int | None = None
    """How many positions the prefix cache supplied when it first ran."""
    num_preemptions: int = 0
    shared_prefix: int = 0
    """How many leading positions are known to be another sequence's too."""
    overhead: float = 0
    """The seconds that its last token took in its own processors, penalties and grammar."""
    waits_for: Future[Any] | None = None
    """A readout's work on another thread. The sequence sits out every step until that is done."""

    forks: list["Sequence"] = field(default_factory=list)
    """Made by a readout in this step, and not yet handed to the scheduler."""
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def __post_init__(self) -> None:
        self._prompt_length = len(self.prompt)

    def __len__(self) -> int:
        return self._prompt_length + len(self.output_ids)

    @property
    def sort_key(self) -> tuple[int, ...]:
        """Within its group, lower runs first and is preempted last."""
        return self.priority, self.arrival, self.index

    @property
    def num_settled(self) -> int:
        """How many computed positions will never be rewound."""
        return self.num_computed if self.num_confirmed is None else min(self.num_computed, self.num_confirmed)

    def cut(self, start: int, stop: int) -> list[Span]:
        """The spans of a range of its positions."""
        length = self._prompt_length
        if 0 <= start - length == stop - length - 1 < len(self.output_ids):
            return [Tokens.of(self.output_ids[start - length])]
        spans = self.prompt.cut(start, stop) if start < length else []
        generated = self.output_ids[max(start - length, 0) : max(stop - length, 0)]
        return [*spans, Tokens(tuple(generated))] if generated else spans

    def positions(self, start: int, stop: int) -> tuple[int, ...]:
        """The rotary positions of a range of its positions."""
        known, length = self.prompt.positions, self._prompt_length
        shift = known[-1] - length
        if start >= length and stop == start + 1:
            return (start + shift,)
        return (*known[start : min(stop, length)], *range(max(start, length) + shift, stop + shift))

    def digest(self, block: int, block_size: int) -> bytes:
        """The prefix cache's hash of a full block, which covers everything up to its end."""
        while (done := len(self.digests)) <= block:
            chain = hashlib.sha256(self.digests[-1] if done else self._root())
            for span in self.cut(done * block_size, (done + 1) * block_size):
                chain.update(span.identity())
            if self.edits is not None:  # a bidirectional span's rows see the edits of its later ones too
                stop = (done + 1) * block_size
                chain.update(self.edits.identity(done * block_size, self.prompt.chunk_end(stop - 1, stop)))
            self.digests.append(chain.digest())
        return self.digests[block]

    def _root(self) -> bytes:
        # Another hash than the blocks', so that no salt can spell out someone else's first block.
        context = self.prompt.cache_salt, self.adapter and self.adapter.digest, self.epoch
        return hashlib.blake2s(repr(context).encode()).digest()

    def extend_prompt(self, prompt: Prompt) -> None:
        """Before its first token, takes a prompt that goes on from its own with latent steps."""
        self.num_latent += len(prompt) - self._prompt_length
        self.prompt, self._prompt_length = prompt, len(prompt)

    def lead(self, companion: "Companion") -> None:
        """Attaches a companion, which from now on shares this sequence's output tokens."""
        self.companion, companion.leader, companion.output_ids = companion, weakref.ref(self), self.output_ids

    def readout(self, kind: type[R]) -> R | None:
        """The sequence's readout of this kind, if it has one."""
        for readout in self.readouts:
            if isinstance(readout, kind):
                return readout
        return None

    def fork(self, index: int) -> None:
        """Starts a sequence that shares this one's blocks and has a copy of its state."""
        self.forks.append(self.copy(index))

    def copy(self, index: int) -> Self:
        """A copy with a new id. Its block tables name the same blocks, which `KVCacheManager.fork` must retain."""
        other = replace(
            self,
            index=index,
            readouts=[readout.fork() for readout in self.readouts],
            output_ids=list(self.output_ids),
            id=next(_ids),
            block_tables=[table.copy() for table in self.block_tables],
            digests=list(self.digests),
            draft_ids=[],
            num_preemptions=0,
            forks=[],
            finish_reason=None,
        )
        if self.companion is not None:
            other.lead(self.companion.copy(index))
        return other

    def share_blocks(self, source: "Sequence") -> None:
        """For a copy that is not queued yet: takes the blocks that its source holds now."""
        self.block_tables, self.num_computed = [table.copy() for table in source.block_tables], source.num_computed
        if self.companion is not None and source.companion is not None:
            self.companion.share_blocks(source.companion)

    def finish(self, reason: str, cause: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, cause


@dataclass(eq=False)
class Companion(Sequence):
    """Another prompt that takes its leader's tokens, as guidance needs. It is queued, forked and ended with it."""

    leader: "weakref.ref[Sequence] | None" = None
    newest: "tuple[int, Buffer] | None" = None
    """A length, and the final hidden state of the last position at that length. It survives preemption."""

    @property
    def sort_key(self) -> tuple[int, ...]:
        return *super().sort_key, 1

    @property
    def state(self) -> "Buffer | None":
        """`[1, hidden size]`: the final hidden state of its last position, once that has been computed."""
        return self.newest[1] if self.newest is not None and self.newest[0] == len(self) else None
