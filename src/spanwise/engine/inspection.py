"""Checks what a request asks to read inside the model, and builds the readouts for it."""

from spanwise.cache.specs import Recurrent
from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError
from spanwise.readouts.attention_maps import AttentionMaps
from spanwise.readouts.hidden_states import HiddenStates
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks


def hidden_states_readout(layers: list[int] | None, keep_all: bool, shape: ModelShape) -> HiddenStates:
    return HiddenStates(keep_all, _numbered("hidden_layers", layers or [], shape.num_layers + 1))


def attention_readout(params: SamplingParams, shape: ModelShape, positions: int, max_bytes: int) -> AttentionMaps:
    """Validates `attention_layers`, and builds their readout. `positions` is the most that the maps may cover."""
    layers = _numbered("attention_layers", params.attention_layers or [], shape.num_layers)
    attending = [layer for layer, spec in enumerate(shape.layer_specs) if not isinstance(spec, Recurrent)]
    if recurrent := [layer for layer in layers if layer not in attending]:
        remedy = f"use {attending}" if attending else "leave it out"
        message = f"attention_layers names layer {recurrent[0]}, which is recurrent and has no map: {remedy}."
        raise InvalidInputError(message, "attention_layers")
    if (size := 4 * params.width * attention_values(params, shape, positions)) > max_bytes:
        raise InvalidInputError(
            f"attention_layers would give up to {size >> 20} MiB of maps, and the limit is {max_bytes >> 20}: ask for "
            "fewer layers or tokens, set attention_last, or raise request_memory_bytes.",
            "attention_layers",
        )
    return AttentionMaps(layers, params.attention_last)


def attention_values(params: SamplingParams, shape: ModelShape, positions: int) -> int:
    """The size of one completion's maps, `[layers, heads, rows, positions]`, in numbers."""
    rows = min(positions, params.attention_last or positions)
    return len(params.attention_layers or ()) * (shape.num_heads or shape.unsplit_heads) * rows * positions


def _numbered(field: str, layers: list[int], count: int) -> tuple[int, ...]:
    return tuple(checks.integer(field, layer, -count, count - 1) % count for layer in layers)
