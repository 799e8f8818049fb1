"""What a source of draft tokens provides."""

from abc import ABC, abstractmethod

from spanwise.core.sequence import Sequence


class Proposer(ABC):
    @abstractmethod
    def propose(self, wanted: dict[Sequence, int]) -> None:
        """Gives each sequence up to so many `draft_ids`. No draft token can change a result."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def reset(self) -> None:
        """Forgets every sequence and prefix, in whatever state an interrupt left them."""
