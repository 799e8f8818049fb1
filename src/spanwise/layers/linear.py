"""Matrix multiplications and embedding tables."""

import copy
import math
import weakref
from typing import Any, Self, cast

import numpy as np

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.format import Format
from spanwise.kernels.formats.lazy_tensor import Index, LazyTensor, Origin
from spanwise.kernels.formats.rounding import InputHints, RotatedFormat
from spanwise.kernels.formats.selection import format_for
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.layers.weights import Weights
from spanwise.utils import checks
from spanwise.utils.narrow_floats import to_float32

ACTIVATION_NAMES = {name: name for name in ("identity", "silu", "gelu", "relu", "tanh", "sigmoid")} | {"swish": "silu"}
ACTIVATION_NAMES |= dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


def activation_of(config: dict[str, Any], key: str, default: str) -> str:
    """The kernels' name for the activation that a config gives under `key`."""
    return ACTIVATION_NAMES[checks.choice(key, config.get(key, default), ACTIVATION_NAMES)]


class Linear:
    """One or more of a checkpoint's matrices for the same input, fused into one matmul, at their stored precision.

    `outputs` gives each matrix's name and width. With `gated`, they are a gate and an up projection, and the result
    is `activation(gate) * up`. For a rank's shard, `rows` picks each one's outputs, or `columns` the inputs.
    Rounding takes account of `after`, the matmul whose outputs are its inputs, and of attention's `value_rows`.
    """

    takes_lora = False
    adds_bias = True
    """Whether this rank adds a bias, if there is one."""

    def __init__(
        self,
        weights: Weights,
        in_features: int,
        outputs: dict[str, int],
        bias: bool = False,
        activation: str = "identity",
        gated: bool = False,
        rows: list[Index] | None = None,
        columns: slice | None = None,
        after: "Linear | None" = None,
        value_rows: int = 0,
    ) -> None:
        parts = [weights.get(f"{name}.weight", width, in_features) for name, width in outputs.items()]
        biases = [weights.get(f"{name}.bias", width) for name, width in outputs.items() if bias]
        if rows is not None:
            parts = [whole.rows(own) for whole, own in zip(parts, rows, strict=True)]
            biases = [whole.rows(own) for whole, own in zip(biases, rows, strict=False)]
        if columns is not None:
            parts = [part.columns(columns) for part in parts]
        self.kernels, self._lora = weights.kernels, weights.lora
        self.part_shapes, self.is_shard = [part.shape for part in parts], rows is not None or columns is not None
        self._parts, self._biases, self._activation, self._gated = parts, biases, activation, gated
        self._hints: InputHints = InputHints(after._parts if after else (), value_rows)
        self.count = sum(map(math.prod, self.part_shapes))
        self.use = weights.use
        self.activates = gated or activation != "identity"
        self.format, self._asked_bits = self.format_at(weights.bits), weights.bits
        self.matrix: Any = None
        """The back end's matrix, once it is packed."""
        self.bias: Array | None = None
        self.bare_matrix: Any = None
        """The same weights with no bias, activation or gate, once `pack_bare` has made them."""
        self.origins = [cast(Origin, part.origin) for part in parts]
        self._bias_origins = [cast(Origin, part.origin) for part in biases]
        self._feeder_origins: list[Origin] = after.origins if after else []
        self._value_rows = value_rows
        self._twin: Linear | None = None
        self._registry = weakref.proxy(weights.registry)  # a cycle would keep a closed model's weights
        weights.registry.add(self)

    def pack(self) -> None:
        """Reads its weights, and hands them to the back end."""
        self.bias = np.concatenate([to_float32(part.read()) for part in self._biases]) if self._biases else None
        weights, ending = self.format.encode(self._parts, self.kernels), (self.bias, self._activation, self._gated)
        old = self.matrix
        self.matrix = self.kernels.pack(weights, *ending) if old is None else self.kernels.repack(old, weights, *ending)
        self._release_checkpoint()

    @property
    def sources(self) -> frozenset[str]:
        """The names of the tensors that its packed values depend on."""
        feeders = self._feeder_origins if isinstance(self.format, RotatedFormat) else ()
        return frozenset(origin.name for origin in (*self.origins, *self._bias_origins, *feeders))

    def refresh(self) -> bool:
        """Repacks from the current weights, in place if it can. Returns whether recorded passes became invalid."""
        old, registry, bits = self.matrix, self._registry, self._bits(self._asked_bits)
        if self._twin is not None:
            self.share(self._twin)
        else:
            parts, self._biases = (
                [registry.read_again(own) for own in each] for each in (self.origins, self._bias_origins)
            )
            stored = [registry.stored_types[origin.name].bits for origin in self.origins]
            if any(own and not (part.is_packable or part.integers) for own, part in zip(stored, parts, strict=True)):
                # Floats have replaced quantised weights. Only the engine's own formats can be made from those.
                bits = bits or (4 if max(own or 16 for own in stored) <= 4 and self.rounds_to(4) else 8)
                parts = [part.widened() for part in parts]
            feeders = [registry.read_again(origin) for origin in self._feeder_origins if bits == 4]
            self._parts = parts
            self.format = format_for(parts, bits, self.kernels, InputHints(feeders, self._value_rows))
            self.pack()
        if had_bare := self.bare_matrix is not None:
            self.bare_matrix = None
            self.pack_bare()
        return had_bare or self.matrix is not old

    def pack_bare(self) -> None:
        """Reads its weights again for `bare_matrix`, which all DoRA adapters share."""
        if self.bare_matrix is None:
            parts = [self._registry.read_again(origin) for origin in self.origins]
            self.bare_matrix = self._pack_other(parts, self._bits(self._asked_bits), None)

    def share(self, twin: "Linear") -> None:
        """In place of `pack`, takes the packed matrix of its twin in another build of the same model."""
        self.matrix, self.format, self.bias, self._twin = twin.matrix, twin.format, twin.bias, twin
        self._release_checkpoint()

    @property
    def is_packed(self) -> bool:
        return self.matrix is not None

    @property
    def is_rounded(self) -> bool:
        """Whether it quantises floating-point weights."""
        return self._bits(self._asked_bits) is not None

    def rounds_to(self, bits: int) -> bool:
        """Whether it takes exactly `bits` in a model that is quantised to them."""
        return self._bits(bits) == bits

    def format_at(self, bits: int | None) -> Format:
        """The format that it would take if the model were quantised to `bits`. Ask before it is packed."""
        return format_for(self._parts, self._bits(bits), self.kernels, self._hints)

    def __call__(self, x: Buffer, residual: Buffer | None = None, out: Buffer | None = None) -> Buffer:
        if self.matrix is None:  # an adapter's classifier is built on any thread, and only a step's may pack
            self.pack()
        return self._lora.linear(self, x, residual, out)

    def _bits(self, asked: int | None) -> int | None:
        """The bits that this kind of matmul is quantised to in a model of `asked` bits, or None to leave it."""
        return None

    def _pack_other(self, parts: list[LazyTensor], bits: int | None, bias: Array | None) -> Any:
        """Packs another matrix with no activation, and leaves `matrix` as it is."""
        return self.kernels.pack(format_for(parts, bits, self.kernels, InputHints()).encode(parts, self.kernels), bias)

    def _release_checkpoint(self) -> None:
        self._parts, self._biases, self._hints = [], [], InputHints()


class Projection(Linear):
    """A matmul inside a layer, which is quantised on request and takes LoRA adapters."""

    takes_lora = True

    def _bits(self, asked: int | None) -> int | None:
        return asked


class RowParallelLinear(Projection):
    """An output projection. Ranks multiply their `columns` and all-reduce; the first adds the bias and residual."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        in_features: int,
        width: int,
        bias: bool,
        columns: slice | None,
        after: Linear | None = None,
    ) -> None:
        self._shard, self.adds_bias = weights.shard, weights.shard is None or weights.shard.rank == 0
        super().__init__(weights, in_features, {name: width}, bias and self.adds_bias, columns=columns, after=after)

    def __call__(self, x: Buffer, residual: Buffer | None = None, out: Buffer | None = None) -> Buffer:
        x = super().__call__(x, residual if self.adds_bias else None, out)
        return x if self._shard is None else self.kernels.exchange(x, self._shard.all_reduce)


class LMHead(Linear):
    """From hidden states to logits. In int4 it keeps 6 bits, since fewer cost more here than anywhere else."""

    def __init__(self, weights: Weights, name: str, vocab_size: int, width: int, bias: bool = False) -> None:
        super().__init__(weights, width, {name: vocab_size}, bias)
        self._register(weights.registry)

    def with_weight(self, weight: Array) -> Self:
        """A copy with another `[vocabulary, hidden size]` matrix, which is not quantised."""
        other = copy.copy(self)
        other.matrix = self._pack_other([LazyTensor.of(weight)], None, self.bias)
        return other

    def __call__(self, x: Buffer, residual: Buffer | None = None, out: Buffer | None = None) -> Buffer:
        tuned = self._lora.head
        return super().__call__(x, residual, out) if tuned is None else tuned(x, out)

    def _register(self, registry: WeightRegistry) -> None:
        registry.head = self

    def _bits(self, asked: int | None) -> int | None:
        return asked and max(asked, 6)


class Embedding(LMHead):
    """A table of rows, times `scale`. One that is `tied` is also the LM head, and is otherwise not quantised."""

    def __init__(
        self, weights: Weights, name: str, vocab_size: int, width: int, tied: bool = False, scale: float = 1
    ) -> None:
        self._tied, self.scale = tied, scale
        super().__init__(weights, name, vocab_size, width)

    def lookup(self, ids: list[int]) -> Buffer:
        return self.kernels.lookup(self.matrix, ids, self.scale)

    def _register(self, registry: WeightRegistry) -> None:
        registry.embedding = self
        if self._tied:
            registry.head = self

    def _bits(self, asked: int | None) -> int | None:
        return super()._bits(asked) if self._tied else None
