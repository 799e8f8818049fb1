"""What a kernel set provides. Activations are float32 `[rows, width]` tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from spanwise.core.readout import Draw
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight

PAGE = 16
"""Cache slots that are stored together. A block is a whole number of pages."""

ACTIVATIONS = ("identity", "silu", "gelu", "gelu_tanh", "relu", "tanh")

Matrix = TypeVar("Matrix")


class Batch(NamedTuple):
    """Where a step's rows belong. All are int32, and all but `pages` have one entry a row."""

    positions: Tensor
    """For position embeddings."""
    segments: Tensor
    """Which text of a pair the row is from."""
    indices: Tensor
    """Each row's index in its sequence's cache."""
    visible: Tensor
    """How many of its sequence's positions it attends to."""
    tables: Tensor
    """Where the row's sequence starts in `pages`. A sequence's rows are adjacent and in order."""
    adapters: Tensor
    """Which of the adapters in use the row takes, or -1."""
    pages: Tensor


@dataclass(frozen=True)
class AttentionSpec:
    queries: int
    keys: int
    dim: int
    scale: float
    window: int = 0
    """If set, a row attends only to this many positions, its own included."""
    softcap: float = 0
    """If set, a score becomes `softcap * tanh(score / softcap)`."""


class HeadNorms(NamedTuple):
    """RMS norms of each query head and each key head, before rotation."""

    weights: Tensor
    """`[2, dim]`."""
    epsilon: float


class LowRank(NamedTuple):
    """A change of `up @ down` to a matrix."""

    down: Tensor
    up: Tensor


Forward = Callable[[Tensor, Batch], list[Tensor]]


def page_shape(kv_heads: int, head_dim: int) -> tuple[int, int, int]:
    """One layer's page: for each head, keys as `[dim, PAGE]` and values as `[PAGE, dim]`, `dim` padded."""
    return kv_heads, 2, PAGE * (head_dim + -head_dim % PAGE)


class Kernels(ABC, Generic[Matrix]):
    name: str
    threads: int
    device = torch.device("cpu")
    """Where its activations live. Tensors passed to it must be there, but for weights to pack."""

    def share_threads_with_torch(self) -> None:
        """For a model that does heavy work in PyTorch between kernels, where two thread pools would fight."""

    def stepping(self) -> AbstractContextManager[None]:
        """The context in which the calling thread runs a step."""
        return nullcontext()

    @abstractmethod
    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Tensor | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> Matrix:
        """Joins `[outputs, inputs]` weights of one dtype, keeping it. A gated matrix's halves are gate and up."""

    @abstractmethod
    def lookup(self, matrix: Matrix, ids: list[int]) -> Tensor:
        """Rows of the weights, widened exactly. Any thread may call it."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        added: Tensor | None = None,
    ) -> Tensor:
        """`activation(x @ weights.T + bias + added)`, or `activation(gate) * up` if gated; plus the residual."""

    @abstractmethod
    def grouped_matmul(
        self, x: Tensor, matrices: Sequence[Matrix | None], choices: Tensor, width: int, split: bool = False
    ) -> Tensor:
        """Products of each row with the matrices that it picks, as `[rows, top_k * width]`.

        `choices` is int32 `[rows, top_k]`, or `[rows]`, and a row picks no matrix twice. With `split`, each pick
        has its own equal part of the row as input. A matrix may read only the start of its input and
        fill only the start of `width`, which leaves the rest undefined. None and -1 give zeros.
        """

    @abstractmethod
    def route(self, logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
        """Each row's best columns (int32, the lower first in a tie) and their softmax, over those if `normalise`."""

    @abstractmethod
    def moe_combine(self, x: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        """The sum of each row's equal parts, times its `shares`; plus the residual."""

    @abstractmethod
    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        """A layer norm if there is a bias, and an RMS norm if not; plus the residual."""

    @abstractmethod
    def add_rows(self, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        """`x + table[indices]`."""

    @abstractmethod
    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1) -> Tensor:
        """For each row, the cosines and then the sines of position times frequency, times `scale`."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        heads: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        """Rotates, writes every row's key and value to `cache`, `[pages, *page_shape]`, then attends.

        With n angles a row, dimension d of a head turns against d + n / 2, and those from n on stay.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        """One token a row, or -1 for a row with NaN or nothing above minus infinity.

        Rows that are not greedy are left divided by the temperature, with filtered tokens at minus infinity.
        """

    @abstractmethod
    def score(self, logits: Tensor, ids: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, log-probabilities (or logits) and ranks of each row's `ids`, then of its `top` best.

        Among equal logits, the lower id ranks first.
        """

    def with_exact_attention(self) -> "Kernels[Matrix]":
        """Kernels whose attention over a float32 cache rounds nothing to fewer bits."""
        return self

    def pack_update(self, parts: Sequence[LowRank]) -> Any:
        """Joins float32 changes to the parts of a fused product. Some may have rank 0."""
        down, up = torch.cat([part.down for part in parts]), torch.block_diag(*(part.up for part in parts))
        return *(self.pack([LazyTensor.of(matrix)]) for matrix in (down, up)), len(down)

    def low_rank(self, x: Tensor, updates: Sequence[Any | None], choices: Tensor | None, width: int) -> Tensor:
        """The product of each row with the update that it chooses, or else the first. None and -1 give zeros."""
        downs, ups, ranks = zip(*(update or (None, None, 0) for update in updates), strict=True)
        if choices is None:
            return self.linear(self.linear(x, downs[0]), ups[0])
        return self.grouped_matmul(self.grouped_matmul(x, downs, choices, max(ranks)), ups, choices, width)

    def attention_dtype(self, usual: torch.dtype) -> torch.dtype:
        """For keys and values, once the model is packed: the usual one, or one that these kernels are faster on."""
        return usual

    def batch(self, columns: list[list[int]]) -> Batch:
        return Batch(*(torch.from_numpy(np.array(column, np.int32)) for column in columns))

    def exchange(self, x: Tensor, edit: Callable[[Tensor], None]) -> Tensor:
        """Lets other code edit an activation in place, in a compiled pass too. Ranks add their sums so."""
        edit(x)
        return x

    def take_rows(self, table: Tensor, rows: list[int]) -> Tensor:
        return table[rows]

    def put_rows(self, table: Tensor, rows: list[int], values: Tensor) -> None:
        table[rows] = values

    def compile(self, forward: Forward, width: int, max_rows: int) -> Forward:
        """A faster equal of `forward`, which must compute by kernel calls alone.

        Its results are valid until it is next called.
        """
        return forward
