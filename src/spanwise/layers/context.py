"""What a model's `forward` is given: a step's inputs, each layer's state, and the taps."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import AttentionSpec, Batch, HeadNorms, PagedKV, RecurrentState, ScoreTerms


class LayerCache(NamedTuple):
    """The memory of one layer's state, and the cache group whose block tables address it."""

    memory: Buffer
    group: int
    first_head: int = 0
    """Where a recurrent layer's heads start among its group's."""


class Queries(NamedTuple):
    """The arguments of one layer's attention, apart from its KV cache."""

    qkv: Buffer
    angles: Buffer | None
    spec: AttentionSpec
    norms: HeadNorms | None
    terms: ScoreTerms


class TappedKV(PagedKV):
    """The cache of a layer whose attention map is wanted. Attention leaves its queries here."""

    queries: Queries


class ForwardContext:
    """One pass over a flat ragged batch. Each input has one row for each position that the step computes."""

    def __init__(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        taps: Collection[Tap] = (),
        steer: Callable[[Buffer, int], Buffer] | None = None,
    ) -> None:
        """`steer` applies the rows' edits at an `Edit.place`."""
        self.embeddings = batch.embeddings
        """`[rows, hidden size]`, and then the model's `extra_inputs`, if it has any."""
        self.inputs = batch.columns
        """int32 `[rows]` by name, such as "positions" and "token_type_ids"."""
        self.tapped: dict[Tap, Buffer] = {}
        self.attended: dict[int, TappedKV] = {}
        self._page_table, self._caches, self._taps, self._steer = batch.page_table, caches, taps, steer

    @property
    def is_steered(self) -> bool:
        return self._steer is not None

    def kv(self, layer: int) -> PagedKV:
        """The paged KV cache of a layer that declared `Full`, `Window` or `Shared`."""
        (pages, group, _), inputs = self._caches[layer], self.inputs
        places = inputs["cache_positions"], inputs["context_lens"], inputs[f"page_offsets.{group}"]
        if Tap("attention", layer) in self._taps:
            return self.attended.setdefault(layer, TappedKV(pages, *places, self._page_table))
        return PagedKV(pages, *places, self._page_table)

    def recurrent_state(self, layer: int) -> RecurrentState:
        """The state of a layer that declared `Recurrent`."""
        memory, group, first_head = self._caches[layer]
        offsets = self.inputs[f"read_offsets.{group}"], self.inputs[f"write_offsets.{group}"]
        return RecurrentState(memory, first_head, *offsets, self._page_table)

    def tap(self, name: str, layer: int, x: Buffer) -> Buffer:
        """Marks a place where requests may edit `x`, and then read it. The model goes on with the result."""
        if self._steer is not None and name == "residual":
            x = self._steer(x, layer)
        if (place := Tap(name, layer)) in self._taps:
            self.tapped[place] = x
        return x

    def before_norm(self, x: Buffer) -> Buffer:
        """Marks the last layer's output, which a control vector may edit before the final norm."""
        return x if self._steer is None else self._steer(x, len(self._caches) + 1)
