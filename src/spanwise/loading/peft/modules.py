"""Sorts an adapter's tensors by the module that they belong to, and does PEFT's arithmetic on them."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanwise.core.errors import CheckpointError, unsupported
from spanwise.kernels.dtypes import FLOAT_TYPES, Array, name_of
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.peft.config import MERGE, lora_scale
from spanwise.lora.adapter import Update
from spanwise.utils.narrow_floats import to_float32

WRAPPERS = re.compile(r"^base_model\.(model\.)?|(?<=\.)(base_layer|modules_to_save|token_adapter)\.")
"""The parts of a tensor's name that are PEFT's own."""
KEY = re.compile(r"(.*?)\.?(lora_[AB]\.\w+|lora_magnitude_vector(?:\.weight)?|[^.]*)", re.DOTALL)
ROLES = {
    **{"lora_A.weight": "down", "lora_B.weight": "up", "lora_B.bias": "lora_bias"},
    **{"lora_embedding_A": "down", "lora_embedding_B": "up", "trainable_tokens_delta": "token_rows"},
    **{"lora_magnitude_vector": "magnitude", "lora_magnitude_vector.weight": "magnitude"},
}
VALUES_AT_ONCE = 1 << 22  # a table of embeddings is too large to widen whole


@dataclass
class SavedModule:
    """An adapter's tensors for one module of the model."""

    name: str
    parameters: dict[str, Array]
    """Whole tensors, such as "weight" and "bias", as saved. They may be mapped from the file."""
    peft_tensors: dict[str, Array]
    """PEFT's own tensors in float32, by their `ROLES`. "up" and "lora_bias" are already scaled."""
    is_table: bool = False
    """Whether its LoRA is an embedding's, whose weights are `[inputs, outputs]`."""

    @property
    def has_lora(self) -> bool:
        return "down" in self.peft_tensors

    def check_shape(self, role: str, shape: tuple[int, ...]) -> None:
        if (own := self.parameters.get(role)) is not None and own.shape != shape:
            raise CheckpointError(
                f"It is for another model: here {self.name}.{role} is {list(shape)}, and not {list(own.shape)}."
            )

    def update(self, outputs: int, inputs: int, weight: Array | None, shift: Array | None = None) -> Update:
        """The module's LoRA, checked against a matrix of `[outputs, inputs]`. DoRA needs that `weight`.

        A change to the bias alone, `shift`, gets a LoRA of zeros.
        """
        down = self.peft_tensors.get("down", np.zeros((1, inputs), np.float32))
        up = self.peft_tensors.get("up", np.zeros((outputs, 1), np.float32))
        magnitude, lora_bias = self.peft_tensors.get("magnitude"), self.peft_tensors.get("lora_bias")
        vectors_fit = all(own is None or own.shape == (outputs,) for own in (magnitude, lora_bias))
        if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)) or not vectors_fit:
            raise CheckpointError(f"It is for another model: here {self.name} is {outputs} by {inputs}.")
        if lora_bias is not None:
            shift = lora_bias if shift is None else shift + lora_bias
        if magnitude is None or weight is None:
            return Update(down, up, None, shift)
        norms = [np.linalg.norm(to_float32(weight[rows]) + up[rows] @ down, axis=1) for rows in _slices(weight)]
        if not all(own.all() for own in norms):
            raise CheckpointError(f"DoRA divides by the norms of {self.name}, and one is zero: train it again.")
        return Update(down, up, magnitude / np.concatenate(norms), shift)

    def merged(self, weight: Array, is_transposed: bool = False) -> Array:
        """This weight with the module's LoRA or DoRA folded in, in float32."""
        weight = to_float32(weight.T if is_transposed or self.is_table else weight)
        down, up, scale, _ = self.update(len(weight), weight[0].size, weight)
        merged: Array = (weight + up @ down) * (1 if scale is None else scale[:, None])
        return merged.T if is_transposed or self.is_table else merged


def read_modules(config: dict[str, Any], tensors: dict[str, LazyTensor]) -> list[SavedModule]:
    by_module: dict[str, dict[str, Array]] = defaultdict(dict)
    for name in sorted(tensors):
        if not _is_spare(name, tensors) and (match := KEY.fullmatch(WRAPPERS.sub("", name))):
            by_module[match[1]][match[2]] = read_finite(name, tensors[name])
    return [_module(config, name, own) for name, own in by_module.items()]


def read_finite(name: str, saved: LazyTensor) -> Array:
    if saved.dtype.names and saved.dtype not in FLOAT_TYPES.values():
        raise CheckpointError(f"{name} is {name_of(saved.dtype)}: save it in 16 or 32 bits.")
    values = np.atleast_1d(saved.read() if saved.dtype in FLOAT_TYPES.values() else to_float32(saved.read()))
    if not all(np.isfinite(to_float32(values[rows])).all() for rows in _slices(values)):
        raise CheckpointError(f"{name} holds NaN or infinity: train or save it again.")
    return values


def are_equal(first: Array, second: Array) -> bool:
    """Whether two tensors have the same values, whatever their dtypes."""
    pairs = ((to_float32(first[rows]), to_float32(second[rows])) for rows in _slices(first))
    return first.shape == second.shape and all(np.array_equal(*pair) for pair in pairs)


def _is_spare(name: str, names: Container[str]) -> bool:
    """Whether a tensor is redundant. Beside a module that it trained whole, PEFT may save the original or a copy."""
    plain = re.sub(r"\.modules_to_save\.[^.]+\.", ".", name)
    return ".original_module." in name or (plain != name and plain in names)


def _module(config: dict[str, Any], name: str, tensors: dict[str, Array]) -> SavedModule:
    peft_tensors = {ROLES[key]: to_float32(values) for key, values in tensors.items() if key in ROLES}
    parameters = {key: values for key, values in tensors.items() if key not in ROLES}
    if unknown := [key for key in parameters if key.startswith("lora_")]:
        raise unsupported(f"The tensor {name}.{unknown[0]}", MERGE)
    if peft_tensors.keys() - {"token_rows"}:
        needed = {"down", "up", "magnitude"} if config.get("use_dora") else {"down", "up"}
        if needed != peft_tensors.keys() - {"lora_bias"}:
            raise CheckpointError(f"{name} lacks lora_A or lora_B, or its tensors contradict use_dora: save it again.")
        scale = np.float32(lora_scale(config, name, len(peft_tensors["down"])))
        peft_tensors |= {role: peft_tensors[role] * scale for role in ("up", "lora_bias") if role in peft_tensors}
    return SavedModule(name, parameters, peft_tensors, "lora_embedding_A" in tensors)


def _slices(values: Array) -> Iterator[slice]:
    step = max(1, VALUES_AT_ONCE * len(values) // max(1, values.size))
    return (slice(start, start + step) for start in range(0, len(values), step))
