"""What the scheduler asks of the runner. The runner changes none of it, and answers with a `StepOutput`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from spanwise.core.edits import Edits
from spanwise.core.span import Span, Tile
from spanwise.lora.adapter import Adapter

NULL_BLOCK = -1
"""In a block table, a block that is never written and reads as zeros."""

AXES = ("positions", "heights", "widths")
"""The names of a forward pass's rotary positions on each axis."""


class Tap(NamedTuple):
    """A named place in the forward pass whose activations can be read."""

    name: str
    """"residual" is the input of a layer or, one past the last layer, the final hidden states.

    "attention" is what a layer's attention took, from which `StepOutput.attention` computes its map.
    """
    layer: int


class Run(NamedTuple):
    """Consecutive positions of one sequence, from position `start` on."""

    sequence_id: int
    spans: tuple[Span, ...]
    start: int
    length: int
    block_tables: tuple[tuple[Any, ...], ...]
    """One for each cache group: a block for every `block_size` positions or, for recurrent state, pairs of a number
    of positions and the blocks of the state after them."""
    positions: tuple[int, ...]
    """Rotary positions on the first axis. A span's `offsets` give those on any others."""
    adapter: Adapter | None = None
    edits: Edits | None = None


@dataclass(frozen=True)
class Step:
    """One forward pass over a flat ragged batch. With no runs, there is nothing to compute."""

    runs: tuple[Run, ...]
    copies: tuple[tuple[int, int], ...] = ()
    """Blocks to copy first, in order, as (source, destination)."""
    taps: tuple[Tap, ...] = ()
    """The places that some readout reads, beside the final hidden states."""
    to_encode: Tile | None = None
    """A tile to take through the next stage of the vision tower."""
