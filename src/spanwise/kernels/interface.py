"""What a kernel set provides. Activations are float32 `[rows, width]` tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from spanwise.core.readout import Draw

PAGE = 16
"""Cache slots that are stored together. A block is a whole number of pages."""

ACTIVATIONS = ("identity", "silu", "gelu", "gelu_tanh", "relu", "tanh")

Matrix = TypeVar("Matrix")


class Stored(NamedTuple):
    """A checkpoint's tensor, read only when it is needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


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
    pages: Tensor


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int
    scale: float


Forward = Callable[[Tensor, Batch], list[Tensor]]


def page_shape(kv_heads: int, head_dim: int) -> tuple[int, int, int]:
    """One layer's page: for each head, keys as `[dim, PAGE]` and values as `[PAGE, dim]`, `dim` padded."""
    return kv_heads, 2, PAGE * (head_dim + -head_dim % PAGE)


class Kernels(ABC, Generic[Matrix]):
    name: str
    threads: int

    @abstractmethod
    def pack(
        self, parts: list[Stored], bias: Tensor | None = None, activation: str = "identity", gated: bool = False
    ) -> Matrix:
        """Joins `[outputs, inputs]` weights of one dtype, keeping it. A gated matrix has two parts: gate and up."""

    @abstractmethod
    def lookup(self, matrix: Matrix, ids: list[int]) -> Tensor:
        """Rows of the weights, widened exactly. Any thread may call it."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`activation(x @ weights.T + bias)`, or `activation(gate) * up` if gated; plus the residual."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """A layer norm if there is a bias, and an RMS norm if not."""

    @abstractmethod
    def add_rows(self, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        """`x + table[indices]`."""

    @abstractmethod
    def rotary_angles(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        """For each row, the cosines and then the sines of position times frequency."""

    @abstractmethod
    def attention(self, qkv: Tensor, angles: Tensor | None, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        """Rotates, writes every row's key and value to `cache`, `[pages, *page_shape]`, then attends."""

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

    def take_rows(self, table: Tensor, rows: list[int]) -> Tensor:
        return table[rows]

    def put_rows(self, table: Tensor, rows: list[int], values: Tensor) -> None:
        table[rows] = values

    def compile(self, forward: Forward, width: int, most_rows: int) -> Forward:
        """A faster equal of `forward`, which must compute by kernel calls alone.

        Its results are valid until it is next called.
        """
        return forward
