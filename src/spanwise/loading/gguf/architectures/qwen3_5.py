"""Qwen3.5, 3.6 and 3.8, dense and MoE, and Qwen3-Next."""

from typing import NamedTuple

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.gguf.architectures.common import DECODER, decoder
from spanwise.loading.gguf.architectures.qwen import FOR_IMAGES, qwen_experts
from spanwise.loading.gguf.layout import Config, Layout, Names
from spanwise.loading.gguf.settings import Settings
from spanwise.loading.gguf.tensors import Shape, Tensors, computed, joined
from spanwise.utils import checks
from spanwise.utils.narrow_floats import to_float32

NAMES = {
    **DECODER.inner,
    **{"post_attention_layernorm": "post_attention_norm", "mlp.shared_expert_gate": "ffn_gate_inp_shexp"},
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
    "linear_attn.in_proj_ba": "ssm_ba",
}


def read_qwen3_5(settings: Settings) -> tuple[Config, Layout]:
    return _hybrid(settings, "Qwen3_5", "qwen3_5_text", is_tiled=True)


def read_qwen3_5_moe(settings: Settings) -> tuple[Config, Layout]:
    config, layout = _hybrid(settings, "Qwen3_5Moe", "qwen3_5_moe_text", is_tiled=True)
    return config | _experts(settings), layout


def read_qwen3_next(settings: Settings) -> tuple[Config, Layout]:
    config, layout = _hybrid(settings, "Qwen3Next", "qwen3_next", is_tiled=False)
    return config | _experts(settings), layout


def _hybrid(settings: Settings, stem: str, model_type: str, is_tiled: bool) -> tuple[Config, Layout]:
    unused = (*settings.leave_out_mtp(), "mtp.")
    settings.ignore(*FOR_IMAGES)
    net = _DeltaNet.read(settings, is_tiled)
    own = {
        "layer_types": [f"{'linear' if own else 'full'}_attention" for own in _recurrent_layers(settings)],
        **{"linear_num_key_heads": net.key_heads, "linear_num_value_heads": len(net.places)},
        **{"linear_key_head_dim": net.key_dim, "linear_value_head_dim": net.value_dim},
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
    }
    heads = [settings.heads._replace(num_heads=2 * settings.heads.num_heads)] * settings.layers  # each has a gate
    layout = DECODER._replace(inner={**NAMES, **net.names()}, norm_offset=1, heads=heads, unused=unused)
    return decoder(settings, stem, model_type) | own, layout


def _recurrent_layers(settings: Settings) -> list[bool]:
    period = settings.size("full_attention_interval", 4)
    if settings.get(name := "attention.recurrent_layers") is not None:
        return [bool(own) for own in settings.per_layer(name)]
    if 0 in (counts := settings.per_layer("attention.head_count_kv")):
        return [not count for count in counts]
    return [(index + 1) % period != 0 for index in range(settings.layers)]


def _experts(settings: Settings) -> Config:
    config = qwen_experts(settings)
    return config | {
        "num_experts": config["num_local_experts"],
        "shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length"),
        "mlp_only_layers": [at for at in range(settings.layers) if settings.has(f"blk.{at}.ffn_up.weight")],
    }


class _DeltaNet(NamedTuple):
    """Restores a layer's `linear_attn` tensors. Only whole rows or heads move, so quantisation blocks are kept."""

    key_heads: int
    key_dim: int
    value_dim: int
    places: Array
    """Where the file has each value head. A tiled file has every key head's first, then every key head's second."""

    @classmethod
    def read(cls, settings: Settings, is_tiled: bool) -> "_DeltaNet":
        keys, values, width = (settings.size(f"ssm.{name}") for name in ("group_count", "time_step_rank", "inner_size"))
        if values % keys or width % values:
            raise checks.invalid("ssm.time_step_rank", f"a multiple of {keys} and a divisor of {width}", values)
        places = np.arange(values)
        if settings.choice("ssm.v_head_reordered", is_tiled, (False, True)):
            places = places.reshape(-1, keys).T.ravel()
        return cls(keys, settings.size("ssm.state_size"), width // values, places)

    def names(self) -> Names:
        restores = {
            **{"in_proj_qkv.weight": self._qkv, "in_proj_z.weight": self._z, "in_proj_qkvz.weight": self._qkvz},
            **{"in_proj_b.weight": self._beta, "in_proj_a.weight": self._alpha, "out_proj.weight": self._out},
            **{"conv1d.weight": self._conv, "A_log": self._a_log, "dt_bias": self._dt_bias, "norm.weight": self._norm},
        }
        return {f"linear_attn.{name}": restore for name, restore in restores.items()}

    @property
    def _values(self) -> Array:
        """Where the file has each of the values' channels."""
        return np.arange(len(self.places) * self.value_dim).reshape(-1, self.value_dim)[self.places].ravel()

    @property
    def _channels(self) -> Array:
        """Where the file has each channel of the fused queries, keys and values."""
        before = 2 * self.key_heads * self.key_dim
        return np.concatenate([np.arange(before), before + self._values])

    def _input(self, tensors: Tensors, part: int, shape: Shape) -> LazyTensor:
        """The projection to queries, keys and values (`part` 0), or to the output's gate (1)."""
        rows = self._channels, self._values
        return _from_pair(tensors, ("attn_qkv", "attn_gate"), "attn_qkv_gate", rows, part, shape)

    def _qkv(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        return self._input(tensors, 0, shape)

    def _z(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        return self._input(tensors, 1, shape)

    def _qkvz(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        """Qwen3-Next has each key head's rows together, as only the first GGUF files of it do."""
        if tensors.has("ssm_in.weight"):
            return tensors.get("ssm_in.weight", *shape)
        keys, values = self.key_heads * self.key_dim, len(self._values)
        tensors.check_rows("attn_qkv.weight", shape[0], 2 * (keys + values))
        parts = [self._qkv(tensors, (2 * keys + values, shape[1])), self._z(tensors, (values, shape[1]))]
        runs = np.split(np.arange(shape[0]), np.cumsum([keys, keys, values]))
        return joined(parts, np.concatenate([run.reshape(self.key_heads, -1) for run in runs], axis=1).ravel())

    def _beta(self, tensors: Tensors, shape: Shape, part: int = 0) -> LazyTensor:
        return _from_pair(tensors, ("ssm_beta", "ssm_alpha"), "ssm_beta_alpha", (self.places,) * 2, part, shape)

    def _alpha(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        return self._beta(tensors, shape, part=1)

    def _out(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        stored, columns = tensors.get("ssm_out.weight", *shape), self._values
        tensors.check_rows("ssm_out.weight", shape[1], len(columns))
        return stored if np.array_equal(columns, np.arange(shape[1])) else stored.columns(columns)

    def _conv(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        return _reordered(tensors, "ssm_conv1d.weight", self._channels, shape)

    def _a_log(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        """The file has `-exp(A_log)`."""
        stored = _reordered(tensors, "ssm_a", self.places, shape)
        if not (to_float32(stored.read()) < 0).all():
            raise CheckpointError(f"{tensors.prefix}ssm_a in {tensors.file.path} must be negative: convert it again.")
        return computed(shape, lambda rates: np.log(-rates), stored)

    def _dt_bias(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        return _reordered(tensors, "ssm_dt" if tensors.has("ssm_dt") else "ssm_dt.bias", self.places, shape)

    def _norm(self, tensors: Tensors, shape: Shape) -> LazyTensor:
        """The one norm to whose weights the converter does not add 1."""
        return tensors.get("ssm_norm.weight", *shape)


def _reordered(tensors: Tensors, name: str, rows: Array, shape: Shape) -> LazyTensor:
    tensors.check_rows(name, shape[0], len(rows))
    return tensors.get(name, *shape).rows(rows)


def _from_pair(
    tensors: Tensors, names: tuple[str, str], fused: str, rows: tuple[Array, ...], part: int, shape: Shape
) -> LazyTensor:
    """One of two matrices that the file may have fused, with the order of each one's `rows`."""
    tensors.check_rows(name := f"{names[part]}.weight", shape[0], len(rows[part]))
    if tensors.has(f"{fused}.weight"):
        stored = tensors.part(f"{fused}.weight", [len(own) for own in rows], part, shape[1])
    else:
        stored = tensors.get(name, *shape)
    return stored.rows(rows[part])
