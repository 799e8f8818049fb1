"""What a source of draft tokens provides."""

from abc import ABC, abstractmethod

from spanwise.core.sequence import Sequence
from spanwise.core.step import Step
from spanwise.engine.scheduler import Scheduler


class Proposer(ABC):
    chooses_depth = False
    """Whether the proposer picks its own draft length, so that a rejection need not shorten its next drafts."""

    @abstractmethod
    def propose(self, wanted: dict[Sequence, int], scheduler: Scheduler) -> None:
        """Sets each sequence's `draft_ids`, up to its count in `wanted`. No draft token can change a result."""

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:  # noqa: B027  (most need not know)
        """Called with how many of a sequence's draft tokens a step verified, and how many it accepted."""

    def time_step(self, step: Step, drafted: int, seconds: float) -> None:  # noqa: B027
        """Called with how long the target's step took, with its readouts. `drafted` of its rows were draft tokens."""

    def free_cache(self) -> None:  # noqa: B027
        """Lets go of the target's KV cache, which will be made anew before it next proposes."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def reset(self) -> None:
        """Forgets every sequence and prefix, in whatever state an interrupt left them."""
