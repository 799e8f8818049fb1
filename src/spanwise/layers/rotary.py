"""Rotary position embeddings and their scalings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spanwise.core.errors import unsupported
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import Kernels, RotaryAxes
from spanwise.utils import checks
from spanwise.utils.config_fields import section

TRAINED = "original_max_position_embeddings"
UNDERSTOOD = {
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", TRAINED, "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "divisors"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}
MROPE = {"mrope_section", "mrope_interleaved"}


@dataclass(frozen=True, eq=False)
class RotaryConfig:
    """A model's rotary frequencies, after its RoPE scaling."""

    frequencies: Array
    """float32 `[rotary_dim / 2]`."""
    positions: int
    """The longest context that the scaling allows."""
    scale: float = 1
    """The factor on the cosines and sines."""
    default_positions: int | None = None
    """For a scaling that depends on the length, the context within which it changes nothing."""
    axes: Array | None = None
    """If positions may have several axes, the one that each frequency takes, as in `RotaryAxes.choices`."""

    @classmethod
    def read(
        cls, config: dict[str, Any], dim: int, may_be_partial: bool = False, mrope_section: Sequence[int] = ()
    ) -> "RotaryConfig":
        """Takes both `rope_parameters` and the older `rope_theta` with `rope_scaling`.

        A family with interleaved M-RoPE gives its default `mrope_section`.
        """
        settings = _Settings(config, UNDERSTOOD | MROPE if mrope_section else UNDERSTOOD)
        part = checks.number("partial_rotary_factor", settings.get("partial_rotary_factor", 1), 0, 1)
        if settings.kind == "proportional":  # every pair has a frequency, which is 0 for those that stay
            frequencies = _frequencies(settings.positive("rope_theta", 10000), dim) / settings.positive("factor", 1)
            frequencies[int(part * dim // 2) :] = 0
            return cls(frequencies, settings.positions)
        if (part != 1 and not may_be_partial) or not (dim := int(dim * part)) or dim % 2:
            raise unsupported(f"partial_rotary_factor={part}", "this family cannot rotate that part of a head")
        plain = cls(_frequencies(settings.positive("rope_theta", 10000), dim), settings.positions)
        scaled = SCALINGS[checks.choice("rope_type", settings.kind, SCALINGS)](plain, settings)
        return replace(scaled, axes=_interleaved(settings, mrope_section, dim // 2)) if mrope_section else scaled

    @classmethod
    def axial(cls, config: dict[str, Any], dim: int) -> "RotaryConfig":
        """For an image's patches: the first half of the pairs turn with the row, and the rest with the column."""
        settings = _Settings(config, {"type", "rope_type", "rope_theta"})
        checks.choice("rope_type", settings.kind, ("axial", "default"))
        frequencies = _frequencies(settings.positive("rope_theta", 10000), dim // 2)
        return cls(np.tile(frequencies, 2), settings.positions, axes=np.array([1, 2], np.int32).repeat(dim // 4))


class Rotary:
    """Computes each row's cosines and sines, which the attention kernels apply."""

    def __init__(self, kernels: Kernels[Any], config: RotaryConfig) -> None:
        self._kernels, self._scale = kernels, config.scale
        self._frequencies = kernels.upload(config.frequencies)
        self._axes = None if config.axes is None else kernels.upload(config.axes)

    def __call__(self, positions: Buffer, heights: Buffer | None = None, widths: Buffer | None = None) -> Buffer:
        """`[rows, rotary_dim]`, from int32 `[rows]`. Without M-RoPE's further axes, all are equal, as for text."""
        axes = None
        if heights is not None and widths is not None and self._axes is not None:
            axes = RotaryAxes(heights, widths, self._axes)
        return self._kernels.rotary_angles(positions, self._frequencies, self._scale, axes)


def scaling_of(config: dict[str, Any]) -> dict[str, Any]:
    """A config's `rope_parameters` and `rope_scaling` merged, with `rope_type` always set."""
    parameters, scaling = (section(config, name) for name in ("rope_parameters", "rope_scaling"))
    kind = next(filter(None, (own.get(key) for own in (scaling, parameters) for key in ("rope_type", "type"))), None)
    return parameters | scaling | {"rope_type": kind or "default"}


class _Settings(dict[str, Any]):
    """A config's rotary settings. `trained` is the original context length, and `asked` is `max_model_len` or 0."""

    def __init__(self, config: dict[str, Any], understood: set[str]) -> None:
        scaling = scaling_of(config)
        if unknown := sorted(name for name, value in scaling.items() if value and name not in understood):
            raise unsupported(f"The rotary setting {unknown[0]}", "use a checkpoint without it")
        outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        for source in (outer, scaling, {TRAINED: config.get(TRAINED)}):
            self.update({name: value for name, value in source.items() if value is not None})
        self.kind, self.positions = scaling["rope_type"], checks.size(config, "max_position_embeddings", 2048)
        self.trained, self.asked = checks.size(self, TRAINED, self.positions), config.get("max_model_len") or 0

    def positive(self, name: str, default: float | None = None) -> float:
        return checks.number(name, self.get(name, default), 0, 1e30, above_low=True)


def _frequencies(base: float, dim: int) -> Array:
    """`[dim / 2]` inverse frequencies, rounded to float32 at each stage as they were in training."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    return 1 / (float(np.float32(base)) ** exponents.astype(np.float64)).astype(np.float32)


def _interleaved(settings: _Settings, default: Sequence[int], pairs: int) -> Array:
    """The pairs take time, height and width in turn. Time has those that are left once the others have their share."""
    name = "mrope_section"
    checks.choice("mrope_interleaved", settings.get("mrope_interleaved", True), (True,))
    shares = [checks.integer(name, own, 0, 1 << 20) for own in checks.items(name, settings.get(name, default), "sizes")]
    if len(shares) < 3 or any(shares[3:]):  # GGUF has a fourth
        raise checks.invalid(name, "three sizes", shares)
    rounds, axes = np.divmod(np.arange(pairs), 3)
    return np.where(rounds < np.array(shares)[axes], axes, 0).astype(np.int32)


def _interpolate(plain: RotaryConfig, factor: float, kept: Array) -> Array:
    """Blends each frequency with itself divided by `factor`. `kept`, clipped to [0, 1], is the former's share."""
    kept = kept.clip(0, 1)
    frequencies: Array = plain.frequencies * kept + plain.frequencies / factor * (1 - kept)
    return frequencies


def _linear(plain: RotaryConfig, settings: _Settings) -> RotaryConfig:
    factor = settings.positive("factor")
    return RotaryConfig(plain.frequencies / factor, int(plain.positions * factor))


def _llama3(plain: RotaryConfig, settings: _Settings) -> RotaryConfig:
    turns = settings.trained * plain.frequencies / (2 * math.pi)
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    return replace(plain, frequencies=_interpolate(plain, settings.positive("factor"), (turns - low) / (high - low)))


def _divided(plain: RotaryConfig, settings: _Settings, name: str = "divisors") -> RotaryConfig:
    """Divides each frequency by a number of its own. GGUF stores Llama 3's scaling so."""
    factors = [
        checks.number(name, x, 0, 1e30, above_low=True) for x in checks.items(name, settings.get(name), "numbers")
    ]
    if len(factors) != len(plain.frequencies):
        raise checks.invalid(name, f"a list of {len(plain.frequencies)} numbers", factors)
    return replace(plain, frequencies=plain.frequencies / np.array(factors, np.float32))


def _yarn(plain: RotaryConfig, settings: _Settings) -> RotaryConfig:
    factor, count = settings.positive("factor", plain.positions / settings.trained), len(plain.frequencies)
    base = checks.number("rope_theta", settings.get("rope_theta", 10000), 1, 1e30, above_low=True)

    def pair_with(turns: float) -> float:
        return count * math.log(settings.trained / (2 * math.pi * turns), base)

    def mscale(strength: float) -> float:
        return 1 + strength * math.log(max(1, factor)) / 10

    fast, slow = pair_with(settings.positive("beta_fast", 32)), pair_with(settings.positive("beta_slow", 1))
    if settings.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * count - 1)
    scale = mscale(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = mscale(settings.positive("mscale")) / mscale(settings.positive("mscale_all_dim"))
    return RotaryConfig(
        _interpolate(plain, factor, 1 - (np.arange(count, dtype=np.float32) - fast) / (slow - fast or 1e-3)),
        max(plain.positions, int(settings.trained * factor)),
        settings.positive("attention_factor", scale),
    )


# The next two depend on a length. It is the engine's, never a sequence's: cached keys must stay valid as it grows.
def _longrope(plain: RotaryConfig, settings: _Settings) -> RotaryConfig:
    name = "long_factor" if settings.asked > settings.trained else "short_factor"
    stretch = max(1, settings.positive("factor", plain.positions / settings.trained))
    return RotaryConfig(
        _divided(plain, settings, name).frequencies,
        plain.positions,
        settings.positive("attention_factor", math.sqrt(1 + math.log(stretch, max(2, settings.trained)))),
        min(settings.trained, plain.positions),
    )


def _dynamic(plain: RotaryConfig, settings: _Settings) -> RotaryConfig:
    factor, dim = settings.positive("factor"), 2 * len(plain.frequencies)
    growth = 1 + factor * max(0, settings.asked / plain.positions - 1)
    base = settings.positive("rope_theta", 10000) * growth ** (dim / max(1, dim - 2))
    return RotaryConfig(_frequencies(base, dim), int(plain.positions * max(1, factor)), 1, plain.positions)


SCALINGS: dict[str, Callable[[RotaryConfig, _Settings], RotaryConfig]] = {
    "default": lambda plain, _: plain,
    "linear": _linear,
    "llama3": _llama3,
    "divided": _divided,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": _dynamic,
}
