"""Rotary position embeddings and their scalings."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanwise.core import checks
from spanwise.core.errors import unsupported
from spanwise.kernels.interface import Kernels


@dataclass(frozen=True)
class RotaryConfig:
    frequencies: Tensor
    stretch: float = 1.0
    """How many times further than `max_position_embeddings` the positions reach."""

    @classmethod
    def read(cls, config: dict[str, Any], dim: int) -> "RotaryConfig":
        """Takes both `rope_parameters` and the older `rope_theta` with `rope_scaling`."""
        settings = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}

        def positive(name: str, default: float | None = None) -> float:
            return checks.number(name, settings.get(name, default), 0, 1e30, above_low=True)

        if settings.get("partial_rotary_factor") not in (None, 1):
            raise unsupported("partial_rotary_factor", "use a model that rotates whole heads")
        scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        checks.choice("rope_type", kind, ("default", "linear", "llama3"))
        frequencies = 1 / positive("rope_theta", 10000) ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        if kind == "linear":
            return cls(frequencies / positive("factor"), positive("factor"))
        if kind == "llama3":
            # Waves that turn often within the trained context are kept, slow ones are stretched.
            turns = positive("original_max_position_embeddings") * frequencies / (2 * math.pi)
            low, high = positive("low_freq_factor"), positive("high_freq_factor")
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return cls(frequencies * kept + frequencies / positive("factor") * (1 - kept))
        return cls(frequencies)


class Rotary:
    def __init__(self, kernels: Kernels[Any], config: RotaryConfig) -> None:
        self._kernels = kernels
        self._frequencies = config.frequencies.to(kernels.device)

    def __call__(self, positions: Tensor) -> Tensor:
        return self._kernels.rotary_angles(positions, self._frequencies)
