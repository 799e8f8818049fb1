"""Checks the tensors that are to replace a model's, and finds their names in its checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.dtypes import FLOAT16, FLOAT_TYPES, Array
from spanwise.loading.loader import LoadedModel
from spanwise.loading.peft.base_model import BaseModel
from spanwise.models.expert_stacks import stacked_matrices
from spanwise.utils import checks, machine
from spanwise.utils.float_arrays import as_tensor
from spanwise.utils.narrow_floats import to_float32

FIELD = "weights"
LARGEST_WEIGHT = 6e4  # float16 holds this, and so do the scales of quantised weights
UNCOUNTED_BYTES = 64 << 20


class UpdateChecker:
    """It changes nothing, so a call that it refuses has no effect."""

    def __init__(self, name: str, loaded: LoadedModel) -> None:
        self._name, self._loaded, self._base = name, loaded, BaseModel(name, registry := loaded.registry)
        uses = *(matrix.sources for matrix in registry.matrices), *(names for names, _ in registry.followers)
        self._replaceable = frozenset[str]().union(*uses)

    def check(self, pairs: Any) -> tuple[dict[str, Array], set[str]]:
        """Gives contiguous host arrays by the checkpoint's names, and the names that they were sent under."""
        tensors, senders = dict[str, Array](), dict[str, str]()
        names = set[str]()
        for sent, given in _listed(pairs):
            for name, values in self._places(sent, _on_host(sent, given)):
                values = self._shaped(sent, name, values)
                if name in tensors and not _are_equal(values, tensors[name]):
                    message = f"{senders[name]} and {sent} are one tensor of {self._name}, and differ: send one."
                    raise InvalidInputError(message, FIELD)
                if name not in self._replaceable:
                    self._check_unchanged(sent, name, values)
                elif name not in tensors:
                    self._check_values(sent, name, values)
                    tensors[name], senders[name] = values, sent
                names.add(sent)
        self._check_room(tensors)
        return tensors, names

    def _places(self, sent: str, values: Array) -> Iterator[tuple[str, Array]]:
        """The checkpoint's tensors that one of Transformers' stands for. It has none if it is never run."""
        registry, (module, _, role) = self._loaded.registry, sent.rpartition(".")
        if (name := registry.saved_as.get(sent, sent)) in registry.shapes:
            yield name, values
        elif found := self._base.find(module, role):
            yield found, values
        elif sent == "lm_head.weight" and registry.head is not None:
            yield registry.head.origins[0].name, values
        elif parts := stacked_matrices(sent, self._base.find):
            rows, width = registry.shapes[parts[0]]
            if values.ndim != 3 or values.shape[2] != width or values.size != len(parts) * rows * width:
                expected = f"a stack of {len(parts)} matrices of the shape {[rows, width]}"
                raise checks.invalid(sent, expected, list(values.shape))
            yield from zip(parts, values.reshape(-1, rows, width), strict=True)
        elif not self._base.never_runs(sent):
            remedy = f"use Transformers' names or the checkpoint's, such as {next(reversed(registry.shapes))}"
            raise InvalidInputError(f"{self._name} has no tensor {checks.quoted(sent)}: {remedy}.", FIELD)

    def _shaped(self, sent: str, name: str, values: Array) -> Array:
        registry = self._loaded.registry
        shape, is_turned = registry.shapes[name], registry.turns_stacks and name in registry.transposed
        if is_turned and values.shape == (shape[0], shape[2], shape[1]):
            values = values.swapaxes(1, 2)
        if values.shape != shape:
            raise InvalidInputError(f"{sent} must have the shape {list(shape)}, not {list(values.shape)}.", FIELD)
        if values.dtype not in FLOAT_TYPES.values():
            return to_float32(values)
        return values if values.flags.c_contiguous else np.ascontiguousarray(values)

    def _check_unchanged(self, sent: str, name: str, values: Array) -> None:
        if not _are_equal(values, self._loaded.registry.stored(name).read()):
            message = f"{sent} cannot be replaced in a running {self._name}: leave it out, or load the model anew."
            raise InvalidInputError(message, FIELD)

    def _check_values(self, sent: str, name: str, values: Array) -> None:
        """One pass over the rows' lengths clears all but a faulty tensor."""
        registry, rows = self._loaded.registry, values.reshape(-1, values.shape[-1] if values.ndim else 1)
        if (squares := self._loaded.kernels.sum_squares(rows)).max() <= LARGEST_WEIGHT**2:
            return
        stored = registry.stored_types[name]
        peak = float(np.abs(to_float32(rows[~(squares <= LARGEST_WEIGHT**2)])).max())
        is_narrow = stored.bits or stored.dtype == FLOAT16 or any(own.is_rounded for own in registry.users([name]))
        if not peak <= (LARGEST_WEIGHT if is_narrow else 3e38):
            cause = f"{peak:g}, which its format cannot hold" if math.isfinite(peak) else "NaN or infinity"
            raise InvalidInputError(f"{sent} holds {cause}: send finite weights of a usual size.", FIELD)

    def _check_room(self, tensors: dict[str, Array]) -> None:
        needed = sum(values.nbytes for name, values in tensors.items() if name not in self._loaded.source.replaced)
        if needed > UNCOUNTED_BYTES and needed > (available := machine.available_memory()):
            sizes = f"{needed >> 20} MiB, and {available >> 20} MiB of memory is available"
            raise InvalidInputError(f"A copy of these weights needs {sizes}: make the KV cache smaller.", FIELD)


def _listed(pairs: Any) -> Iterator[tuple[str, Any]]:
    expected = "pairs of a name and a tensor, or a dictionary of them"
    if isinstance(pairs, str | bytes) or hasattr(pairs, "shape") or not isinstance(pairs, Iterable):
        raise checks.invalid(FIELD, expected, type(pairs))
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str):
            raise checks.invalid(FIELD, expected, pair)
        yield pair[0], pair[1]


def _on_host(name: str, given: Any) -> Array:
    """It shares the caller's memory where it can."""
    if isinstance(values := as_tensor(name, given), np.ndarray):
        return values
    from spanwise.kernels.torch_arrays import to_array  # the caller has imported PyTorch

    return to_array(values if values.element_size() > 1 else values.float())


def _are_equal(first: Array, second: Array) -> bool:
    if first.__array_interface__ == second.__array_interface__:  # a tied matrix, under both its names
        return True
    return np.array_equal(to_float32(first), to_float32(second))
