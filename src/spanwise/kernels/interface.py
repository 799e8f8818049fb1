"""What a back end provides: memory, the kernels that models call, and the kernels that turn logits into tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from spanwise.core.readout import Draw, LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array, DType
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.utils.narrow_floats import BFLOAT16, to_bfloat16, to_float32

if TYPE_CHECKING:
    from torch import Tensor

ACTIVATIONS = ("identity", "silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid", "clamped_gate", "clamped_up")
UP_ACTIVATIONS = {"clamped_gate": "clamped_up"}
"""What a gated matmul applies to its up projection, by its gate's activation. This pair is gpt-oss's SwiGLU."""
NO_LIMIT = 1 << 30
MAX_CONV_SIZE = 16  # of a delta-net, as in csrc/kernels.h

Matrix = TypeVar("Matrix")


class Batch(NamedTuple):
    """The inputs of one forward pass, over a flat ragged batch. A sequence's rows are adjacent and in order."""

    embeddings: Buffer
    """`[rows, hidden size]`."""
    columns: Mapping[str, Buffer]
    """Named int32 `[rows]` inputs, such as positions."""
    page_table: Buffer
    """int32: the page numbers of all the sequences, end to end."""


Forward = Callable[[Batch], list[Buffer]]


@dataclass(frozen=True)
class AttentionSpec:
    """One attention layer's head counts, scale and mask."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int = 0
    """If set, a row attends only to this many positions up to its own, and including it."""
    softcap: float = 0
    """If set, a score becomes `softcap * tanh(score / softcap)`."""
    lookahead: int = NO_LIMIT
    """The most later positions that a row attends to, of those that its `context_lens` allow."""


class ScoreTerms(NamedTuple):
    """What a layer adds to attention's scores."""

    sinks: Buffer | None = None
    """`[num_heads]`: a score that joins each softmax, and has no value."""
    position_bias: Buffer | None = None
    """`[num_heads, 2 * n + 1]`, by the key's position less the query's, plus n. No two lie further apart than n."""


NO_TERMS = ScoreTerms()


class HeadNorms(NamedTuple):
    """RMS norms of each query head and each key head, applied before the rotary embedding."""

    weights: Buffer
    """`[2, head_dim]`."""
    epsilon: float
    values: bool = False
    """Whether value heads get one too, with no weights."""


class RotaryAxes(NamedTuple):
    """For M-RoPE: each row's positions on two further axes, and for each frequency the axis that it takes."""

    heights: Buffer
    widths: Buffer
    choices: Buffer
    """int32: 0 for the row's usual position, 1 for its height and 2 for its width."""


class PagedKV(NamedTuple):
    """One attention layer's KV cache, and where a step's rows belong in it."""

    pages: Buffer
    """`[pages, *page_shape(num_kv_heads, head_dim, itemsize)]`."""
    cache_positions: Buffer
    """Each row's index in its sequence."""
    context_lens: Buffer
    """How many of its sequence's positions each row attends to."""
    page_offsets: Buffer
    """Where each row's sequence starts in `page_table`."""
    page_table: Buffer


class RecurrentState(NamedTuple):
    """One recurrent layer's states, and which of them a step reads and writes. It never writes one that it reads."""

    memory: Buffer
    """float32 `[blocks, heads in a block, a head's size]`. A state is several layers' heads, in several blocks."""
    first_head: int
    """Where this layer's heads start among a state's."""
    read_offsets: Buffer
    """Where `page_table` lists the blocks of the state before each row, or -1 for a row that follows the one above."""
    write_offsets: Buffer
    """The same for the state after each row, or -1 if that is not kept."""
    page_table: Buffer


class RowEdits(NamedTuple):
    """Steering vectors in fixed slots, and which of them each of a step's rows takes at each layer."""

    vectors: Buffer
    """float32 `[slots, width]`."""
    factors: Buffer
    """float32 `[slots, 3]`: each vector's `keep` (0 or 1), `add` and `project`."""
    offsets: Buffer
    """int32 `[rows]`: where each row's list starts in `page_table`, or -1 for a row with no edits."""
    page_table: Buffer
    """int32. With `own = page_table[offset:]`, a row's slots at layer i are `own[own[i] : own[i + 1]]`."""


@dataclass(frozen=True)
class DeltaNetSpec:
    """The sizes of a gated delta-net layer."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    epsilon: float

    @property
    def group(self) -> int:
        """The adjacent value heads that share a key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def head_channels(self) -> int:
        """The width of one key head's queries, keys and values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def state_sizes(self) -> tuple[int, int]:
        """The floats in a key head's state: of its convolution's last inputs, and of each value head's matrix."""
        window = (self.conv_size - 1) * self.head_channels
        return window + -window % 32, self.key_dim * (self.value_dim + -self.value_dim % 32)


class DeltaNetWeights(NamedTuple):
    conv_weight: Buffer
    """`[conv_size, the width of all queries, keys and values]`, the oldest input's first."""
    decay_rates: Buffer
    dt_bias: Buffer
    """Both are `[num_value_heads]`."""
    norm: Buffer
    """`[value_dim]`."""


class LowRank(NamedTuple):
    """A change of `up @ down` to a matrix, in float32. LoRA calls them B and A."""

    down: Array
    up: Array


class LoRASlots(Protocol):
    """A fixed number of slots for one matmul's LoRA weights. Filling one leaves recorded passes valid."""

    def fits(self, update: Any) -> bool:
        """Whether a result of `Kernels.pack_lora` can be assigned, or needs slots of a higher rank."""

    def assign(self, slot: int, update: Any | None) -> None: ...

    def __call__(self, x: Buffer, slot_ids: Buffer | int) -> Buffer:
        """Each row times the update in its slot. An empty slot and -1 give zeros."""


class Kernels(ABC, Generic[Matrix]):
    """A back end: native CPU, Triton or PyTorch. `Matrix` is its own type for packed weights.

    Activations are float32 `[rows, width]`, with one row for each token in the step.
    """

    name: str
    threads: int
    on_gpu: bool = False
    has_native_formats: bool = False
    """Whether `pack` takes parts of different dtypes, keeps their `blocks` and follows their `rounding`."""
    all_bfloat16: bool = False
    """Whether `pack` rounds other floating-point weights to bfloat16. Encoders then attend in it too."""

    # Memory

    @abstractmethod
    def upload(self, values: Array | Tensor) -> Buffer:
        """A contiguous buffer with these values, which may share their memory."""

    @abstractmethod
    def download(self, buffer: Buffer) -> Array:
        """A buffer's values on the host, which may share its memory."""

    @abstractmethod
    def as_tensor(self, buffer: Buffer) -> Tensor:
        """A tensor that shares a buffer's memory, for code that computes in PyTorch."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """A large buffer. On a CPU it takes memory only where it is written."""

    @abstractmethod
    def view(self, memory: Buffer, stride: int, offset: int, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """A `[rows, *shape]` view of a flat byte buffer, whose row i starts at byte `i * stride + offset`."""

    @abstractmethod
    def copy(self, source: Buffer, destination: Buffer) -> None: ...

    @abstractmethod
    def concat(self, parts: Sequence[Buffer], axis: int = 0) -> Buffer:
        """A copy of the parts' rows, end to end, or along axis 1 side by side."""

    @abstractmethod
    def take_rows(self, table: Buffer, rows: Sequence[int] | Array) -> Buffer:
        """A copy of some rows. Those of a `[pages, slots, width]` table are numbered through its pages."""

    @abstractmethod
    def put_rows(self, table: Buffer, rows: Sequence[int] | Array, values: Buffer) -> None:
        """The inverse of `take_rows`."""

    def gpu_bytes(self) -> tuple[int, int]:
        """The free and the total memory of the GPU, in bytes. Both are 0 on a CPU."""
        return 0, 0

    def gpu_bytes_held(self) -> int:
        """The bytes of GPU memory that this process holds."""
        return 0

    def trim_memory(self) -> None:
        """Returns the allocator's cached memory to the system, once matrices or buffers have been dropped."""

    # Weights

    def convert(self, weights: Array, out: Array) -> None:
        """Copies weights on the host, rounding to nearest. Both are contiguous, and float32, float16 or bfloat16."""
        if weights.dtype == out.dtype:
            out[...] = weights
        elif out.dtype == BFLOAT16:
            out[...] = to_bfloat16(weights.reshape(-1, 1)).reshape(out.shape)
        else:
            out[...] = to_float32(weights)

    def sum_squares(self, weights: Array) -> Array:
        """float32 `[rows]`: the sum of squares of each row of a checkpoint's matrix."""
        with np.errstate(over="ignore"):
            squares: Array = (to_float32(weights) ** 2).sum(1)
        return squares

    @abstractmethod
    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> Matrix:
        """Joins `[outputs, inputs]` weights, as a `Format` encodes them. A gated matrix's halves are gate and up."""

    def repack(
        self,
        matrix: Matrix,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> Matrix:
        """As `pack`, for new values of `matrix`, which has the same shape, activation and gate, and a bias if they do.

        If their format is the same, it overwrites `matrix` and returns that very object, so that recorded passes stay
        valid. Otherwise it returns another: the old one is then spoilt, and the caller records its passes anew.
        """
        return self.pack(weights, bias, activation, gated)

    @abstractmethod
    def pack_lora(self, parts: Sequence[LowRank]) -> Any:
        """Joins one adapter's updates to the parts of a fused matmul. Some may have rank 0."""

    @abstractmethod
    def lora_slots(self, count: int, in_features: int, out_features: int, updates: Sequence[Any]) -> LoRASlots:
        """Empty slots, each large enough for any of these results of `pack_lora`."""

    def attention_dtype(self, usual: DType, arithmetic: Collection[str]) -> DType:
        """The dtype for keys and values beside formats with this `arithmetic`: the usual one, or a faster one."""
        return usual

    # The forward pass

    @abstractmethod
    def lookup(self, matrix: Matrix, ids: list[int], scale: float = 1) -> Buffer:
        """`[ids, inputs]`: an embedding lookup, in float32 and times `scale`. Any thread may call it."""

    @abstractmethod
    def linear(
        self,
        x: Buffer,
        matrix: Matrix,
        residual: Buffer | None = None,
        out: Buffer | None = None,
        added: Buffer | None = None,
    ) -> Buffer:
        """`activation(x @ weights.T + bias + added)`, or `activation(gate) * up` if gated; plus the residual."""

    @abstractmethod
    def grouped_matmul(
        self, x: Buffer, matrices: Sequence[Matrix], choices: Buffer, width: int, split: bool = False
    ) -> Buffer:
        """`[rows, top_k * width]`: each row times each of the matrices that it chooses.

        `choices` is int32 `[rows, top_k]`, and a row chooses no matrix twice. With `split`, each choice has its own
        equal part of the row as input.
        """

    @abstractmethod
    def route(self, logits: Buffer, top_k: int, normalise: bool, scales: Buffer | None = None) -> tuple[Buffer, Buffer]:
        """Each row's `top_k` expert ids (int32, the lower first in a tie) and routing weights, both `[rows, top_k]`.

        The weights are the softmax over all experts, or over those chosen if `normalise`, times each expert's `scales`.
        """

    @abstractmethod
    def moe_combine(self, x: Buffer, routing_weights: Buffer, residual: Buffer | None = None) -> Buffer:
        """`[rows, width]`: sums the experts' `[rows, top_k * width]` by `routing_weights`, and adds the residual."""

    @abstractmethod
    def norm(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, epsilon: float, residual: Buffer | None = None
    ) -> Buffer:
        """A layer norm if there is a bias, and an RMS norm if not; plus the residual."""

    @abstractmethod
    def elementwise(
        self,
        x: Buffer,
        activation: str = "identity",
        times: Buffer | None = None,
        plus: Buffer | None = None,
        scale: float = 1,
        factor: float = 1,
        out: Buffer | None = None,
    ) -> Buffer:
        """`activation(x * scale) * factor * times + plus`, for buffers of one shape. `out` may be `x`."""

    @abstractmethod
    def take_columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        """A copy of `x[:, start:stop]`."""

    @abstractmethod
    def add_rows(self, x: Buffer, table: Buffer, indices: Buffer) -> Buffer:
        """`x + table[indices]`."""

    @abstractmethod
    def steer(self, x: Buffer, layer: int, edits: RowEdits) -> Buffer:
        """A copy of `x`, `[rows, width]`, in which each row has taken the edits that it lists for `layer`, in order:

            row = (row if keep else 0) + vector * (add + (project * dot(row, vector) if project else 0))

        A row with none keeps its bits. `x` is left as it was.
        """

    @abstractmethod
    def rotary_angles(
        self, positions: Buffer, frequencies: Buffer, scale: float = 1, axes: RotaryAxes | None = None
    ) -> Buffer:
        """`[rows, rotary_dim]`: the cosines and then the sines of position times frequency, times `scale`."""

    @abstractmethod
    def write_kv(
        self, qkv: Buffer, angles: Buffer | None, spec: AttentionSpec, kv: PagedKV, norms: HeadNorms | None = None
    ) -> None:
        """Normalises and rotates each row's keys, and stores them and its values in the cache.

        With n angles a row, dimension d of a head rotates against d + n / 2, and those from n on stay.
        """

    @abstractmethod
    def attend(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Buffer:
        """`[rows, num_heads * head_dim]`: each row's queries, normalised and rotated, attend over the cache.

        A row of `qkv` may end with its queries.
        """

    @abstractmethod
    def attention_map(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        length: int,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Buffer:
        """`[rows, num_heads * length]`: the probability that `attend` gives each of a sequence's first positions.

        All the rows belong to one sequence, and none has `context_lens` above `length`. A position that a row does not
        see gets exactly 0, whatever its page holds, and a sink's share is left out. A row's values do not depend on
        `length` or on the other rows. It runs after a forward pass, and never within a recorded one.
        """

    @abstractmethod
    def causal_conv(self, x: Buffer, weight: Buffer, bias: Buffer | None, state: RecurrentState) -> Buffer:
        """A depthwise convolution along each sequence.

        `weight` is `[kernel size, width]`, and a state holds the last `kernel size - 1` inputs. Both are oldest first.
        """

    @abstractmethod
    def gated_delta_net(
        self, qkvz: Buffer, gates: Buffer, spec: DeltaNetSpec, weights: DeltaNetWeights, state: RecurrentState
    ) -> Buffer:
        """`[rows, num_value_heads * value_dim]`: linear attention along each sequence, by the gated delta rule.

        A row of `qkvz` is all the queries, keys, values and output gates z, and one of `gates` is b and then a for each
        value head. The first three pass a causal convolution and SiLU. Keys get length 1, and queries get
        `key_dim ** -0.5`. With a value head's `[key_dim, value_dim]` state S, each row then computes:

            S *= exp(-decay_rate * softplus(a + dt_bias))
            S += outer(key, sigmoid(b) * (value - key @ S))
            output = rms_norm(query @ S) * silu(z)
        """

    def exchange(self, x: Buffer, edit: Callable[[Buffer], None]) -> Buffer:
        """Lets Python edit an activation in place, in a recorded pass too. Ranks all-reduce through it."""
        edit(x)
        return x

    def batch(self, embeddings: Buffer, columns: Mapping[str, Array], page_table: Array) -> Batch:
        """Puts a step's int32 inputs on the device."""
        return Batch(embeddings, {name: self.upload(each) for name, each in columns.items()}, self.upload(page_table))

    def compile(self, forward: Forward, width: int, padding: Mapping[str, int], max_rows: int) -> Forward:
        """`forward` as a recording or as CUDA graphs, whose results are valid until it is next called.

        `padding` names the batch's columns, each with its value for a row that belongs to no sequence.
        """
        return forward

    # Logits

    @abstractmethod
    def guide_logits(self, logits: Buffer, negative: Buffer, scales: Array) -> None:
        """Classifier-free guidance, in place. Both are `[rows, vocabulary]`, and `scales` is float32 `[rows]`.

        With p and n the log-softmax of a row of each, that of `logits` becomes `(p - n) * scale + n`.
        """

    @abstractmethod
    def adjust_logits(self, logits: Buffer, edits: Sequence[LogitEdit]) -> None:
        """Applies masks, biases and penalties in place. No two edits are of the same row."""

    @abstractmethod
    def sample(self, logits: Buffer, draws: list[Draw]) -> list[int]:
        """One token a row, or -1 for a row with NaN or nothing above minus infinity.

        Rows that are not greedy are left divided by the temperature, with filtered tokens at minus infinity.
        """

    def adjust_and_sample(self, logits: Buffer, edits: Sequence[LogitEdit], draws: list[Draw]) -> list[int]:
        """`adjust_logits`, if there are edits, and then `sample`. A GPU is sent both their settings at once."""
        if edits:
            self.adjust_logits(logits, edits)
        return self.sample(logits, draws)

    @abstractmethod
    def score(self, logits: Buffer, ids: Array, top: int, normalise: bool) -> tuple[Array, Array, Array]:
        """Ids, log-probabilities (or logits) and ranks of each row's int64 `ids`, then of its `top` best.

        Among equal logits, the lower id ranks first.
        """

    # Threads and precision

    def share_threads_with_torch(self) -> None:
        """Runs kernels on PyTorch's threads, for a model that computes in both, where two pools would fight."""

    def stepping(self) -> AbstractContextManager[None]:
        """A context to run each step in, which keeps PyTorch's threads from competing with the kernels'."""
        return nullcontext()

    def with_exact_attention(self) -> Kernels[Matrix]:
        """Kernels whose attention over a float32 cache rounds nothing to fewer bits."""
        return self
