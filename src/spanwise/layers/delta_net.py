"""Gated delta-net: linear attention, whose state does not grow with the sequence."""

from dataclasses import replace

import numpy as np

from spanwise.cache.specs import Recurrent
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import Index
from spanwise.kernels.interface import DeltaNetSpec, DeltaNetWeights, RecurrentState
from spanwise.layers.linear import Linear, Projection, RowParallelLinear
from spanwise.layers.weights import Weights


def state_spec(spec: DeltaNetSpec) -> Recurrent:
    """The recurrent state that a delta-net layer declares."""
    window, matrix = spec.state_sizes
    return Recurrent((window + spec.group * matrix,), spec.num_key_heads)


class GatedDeltaNet:
    """A gated delta-net layer, as in Qwen3.5.

    Its projections are `q_proj`, `k_proj`, `v_proj`, `z_proj`, `b_proj`, `a_proj` and `out_proj`. A tensor-parallel
    rank holds its share of the key heads, each with its value heads.
    """

    def __init__(self, weights: Weights, width: int, spec: DeltaNetSpec) -> None:
        shard, self._kernels = weights.shard, weights.kernels
        heads = spec.num_key_heads, spec.num_value_heads
        key_width, value_width = heads[0] * spec.key_dim, heads[1] * spec.value_dim
        keys, values, own = (
            shard.share(heads[0], unit) if shard else slice(None)
            for unit in (spec.key_dim, spec.group * spec.value_dim, spec.group)
        )
        rows: list[Index] = [keys, keys, values, values]
        widths = {"q_proj": key_width, "k_proj": key_width, "v_proj": value_width, "z_proj": value_width}
        self._qkvz = Projection(weights, width, widths, rows=rows if shard else None)
        gates = dict.fromkeys(("b_proj", "a_proj"), heads[1])
        self._gates = _GateProjection(weights, width, gates, rows=[own, own] if shard else None)

        def conv_weight() -> Array:
            whole = weights.floats("conv1d.weight", 2 * key_width + value_width, 1, spec.conv_size)[:, 0]
            parts = np.split(whole, [key_width, 2 * key_width])
            return np.concatenate([part[share] for part, share in zip(parts, rows, strict=False)]).T

        self._weights = DeltaNetWeights(
            weights.derived_buffer(conv_weight),
            weights.derived_buffer(lambda: np.exp(weights.floats("A_log", heads[1])[own])),
            weights.derived_buffer(lambda: weights.floats("dt_bias", heads[1])[own]),
            weights.buffer("norm.weight", spec.value_dim),
        )
        ranks = shard.size if shard else 1
        self._spec = replace(spec, num_key_heads=heads[0] // ranks, num_value_heads=heads[1] // ranks)
        self._out = RowParallelLinear(weights, "out_proj", value_width, width, False, values if shard else None)

    def __call__(self, x: Buffer, state: RecurrentState, residual: Buffer | None = None) -> Buffer:
        mixed = self._kernels.gated_delta_net(self._qkvz(x), self._gates(x), self._spec, self._weights, state)
        return self._out(mixed, residual)


class _GateProjection(Linear):
    """The b and a projections. They are never quantised: they are small, and an error in a decay compounds."""

    takes_lora = True
