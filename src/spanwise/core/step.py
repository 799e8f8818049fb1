"""What the scheduler asks of the runner: plain, immutable data."""

from dataclasses import dataclass

from spanwise.core.span import Span
from spanwise.lora.adapter import Adapter


@dataclass(frozen=True)
class Run:
    """Consecutive positions of one sequence, from cache index `start` on."""

    spans: tuple[Span, ...]
    start: int
    length: int
    blocks: tuple[int, ...]
    positions: tuple[int, ...]
    """Rotary positions, which are not always cache indices."""
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Step:
    """One forward pass over a flat ragged batch. With no runs, there is nothing to compute."""

    runs: tuple[Run, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """Blocks to copy first, in order, as (source, destination)."""
    layers: tuple[int, ...] = ()
    """Layers whose hidden states some readout wants, beside the final ones."""
    preparing: Span | None = None
    """A span to bring one stage nearer to being ready."""
