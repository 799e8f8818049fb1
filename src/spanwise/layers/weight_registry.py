"""Where each of a checkpoint's matrices goes in a model."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from spanwise.kernels.dtypes import DType
from spanwise.kernels.formats.lazy_tensor import LazyTensor, Origin

if TYPE_CHECKING:
    from spanwise.layers.linear import Embedding, Linear, LMHead
    from spanwise.layers.weights import Source


class WeightEntry(NamedTuple):
    """One use of a checkpoint's matrix: the cuts of `origin` become one of the parts of a fused matmul."""

    destination: "Linear"
    part: int
    origin: Origin


Refresh = Callable[[], bool]
"""Reads some tensors again. It tells whether recorded passes have become invalid."""


class StoredType(NamedTuple):
    dtype: DType
    bits: float | None
    """The width of its integers or FP8 values, if it is quantised."""


class WeightRegistry:
    """Lists a model's matrices, and the checkpoint's tensors that each is made from.

    Layers register as a model is built. No matrix is read until it is packed, so the loader can first size them.
    """

    source: "Source"
    """The tensors as they now are, for whatever reads them after loading. Whoever builds the model sets it."""

    def __init__(self) -> None:
        self.matrices: list[Linear] = []
        self.entries: defaultdict[str, list[WeightEntry]] = defaultdict(list)
        """By the checkpoint's name."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shapes of all the tensors that the model takes, matrices or not, as the checkpoint has them."""
        self.stored_types: dict[str, StoredType] = {}
        self.followers: list[tuple[frozenset[str], weakref.WeakMethod[Refresh]]] = []
        """The `refresh` of each derived value, with the names of the tensors that it is computed from."""
        self.taken: set[str] | None = None
        """If it is a set, the name of each tensor that a layer takes is added to it."""
        self.saved_as: dict[str, str] = {}
        """The checkpoint's names by Transformers' own, where a model knows that they differ."""
        self.transposed: set[str] = set()
        """The matrices that the checkpoint stores as `[inputs, outputs]`."""
        self.transposes_stacks = False
        """Whether Transformers holds the checkpoint's stacks of such matrices the other way round."""
        self.gathered: set[str] = set()
        """The tables that stay in the checkpoint, from which rows are read as they are needed."""
        self.aliases: dict[str, str] = {}
        """For each tied matrix that the checkpoint lacks, the name that it is stored under."""
        self.embedding: Embedding | None = None
        self.head: LMHead | None = None
        self.unused: list[str] = []
        """The checkpoint's modules that are never run, so that an adapter's change to them can be ignored."""
        self.version = 0
        """Changes when new weights could not take the old ones' addresses. A recorded pass is valid for one version."""
        self.after_packing: list[Callable[[], None]] = []

    def add(self, matrix: "Linear") -> None:
        self.matrices.append(matrix)
        for part, origin in enumerate(matrix.origins):
            self.entries[origin.name].append(WeightEntry(matrix, part, origin))

    def note(self, origin: Origin, tensor: LazyTensor) -> None:
        """Notes that a layer has taken a tensor."""
        if origin.name not in self.shapes:
            bits = tensor.blocks.type.layout.bits if tensor.blocks else 8 if tensor.fp8 else tensor.bits
            self.shapes[origin.name], self.stored_types[origin.name] = origin.shape, StoredType(tensor.dtype, bits)
        if self.taken is not None:
            self.taken.add(origin.name)

    def follow(self, names: Iterable[str], refresh: Refresh) -> None:
        """Has a method called when any of these tensors is replaced, for as long as its object lives."""
        self.followers.append((frozenset(names), weakref.WeakMethod(refresh)))

    def finish_packing(self) -> None:
        """Runs what waited for the matrices, once."""
        while self.after_packing:
            self.after_packing.pop(0)()

    def users(self, names: Iterable[str]) -> set["Linear"]:
        """The matmuls that hold any part of these matrices."""
        return {entry.destination for name in names for entry in self.entries.get(name, ())}

    def stored(self, name: str) -> LazyTensor:
        """A tensor that the model took, laid out as in the checkpoint."""
        return self.source.find(self.aliases.get(name, name), self.shapes[name])

    def read_again(self, origin: Origin) -> LazyTensor:
        """The current weights of a matmul's part, with the same cuts as when it was built."""
        tensor = self.stored(origin.name)
        tensor = tensor if origin.expert is None else tensor.expert(origin.expert)
        tensor = tensor.transposed() if origin.name in self.transposed else tensor
        for index in origin.rows:
            tensor = tensor.rows(index)
        for index in origin.columns:
            tensor = tensor.columns(index)
        return tensor

    @property
    def unpacked_bytes(self) -> int:
        """The size of the tensors that are no matmul's, which each build of the model holds in float32."""
        return 4 * sum(
            math.prod(self.shapes[name]) for name in self.shapes.keys() - self.entries.keys() - self.gathered
        )

    @property
    def arithmetic(self) -> set[str]:
        """The `Format.arithmetic` of all the matrices."""
        return {matrix.format.arithmetic for matrix in self.matrices}

    def lora_targets(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the matrices that have slots for adapters."""
        uses = ((name, entry) for name, entries in self.entries.items() for entry in entries)
        return {name: entry.origin.shape for name, entry in uses if entry.destination.takes_lora}
