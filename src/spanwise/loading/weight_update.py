"""Checks the tensors that are to replace a model's, and finds their names in its checkpoint."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.kernels.dtypes import FLOAT16, FLOAT_TYPES, Array
from spanwise.loading.loader import LoadedModel
from spanwise.loading.peft.base_model import BaseModel
from spanwise.models.expert_stacks import STACK, stacked_matrices
from spanwise.utils import checks, machine
from spanwise.utils.float_arrays import as_tensor
from spanwise.utils.narrow_floats import to_float32

FIELD = "weights"
LARGEST_WEIGHT = 6e4  # float16 holds this, and so do the scales of quantised weights
UNCOUNTED_BYTES = 64 << 20
_WRAPPER = "_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
WRAPPERS = re.compile(rf"^((module|{_WRAPPER})\.)+|\b({_WRAPPER})\.")
"""What DDP, `torch.compile`, FSDP and activation checkpointing add to a name."""
BODIES = ("model", "language_model", "transformer", "bert", "roberta")
"""Values of `base_model_prefix`, beside the model's `model_type`. A checkpoint may leave the prefix out."""


class UpdateChecker:
    """Validates the arguments of `load_weights`. It changes nothing, so a refused call has no effect."""

    def __init__(self, name: str, loaded: LoadedModel) -> None:
        self._name, self._loaded, self._base = name, loaded, BaseModel(name, registry := loaded.registry)
        uses = *(matrix.sources for matrix in registry.matrices), *(names for names, _ in registry.followers)
        self._bodies = (*BODIES, loaded.config.get("model_type"))
        self._replaceable = frozenset[str]().union(*uses)

    def check(self, pairs: Any) -> tuple[dict[str, Array], set[str]]:
        """Gives contiguous host arrays by the checkpoint's names, and the names that they were sent under."""
        tensors, senders = dict[str, Array](), dict[str, str]()
        names, may_change = set[str](), _may_reuse_memory(pairs)
        for sent, given in _listed(pairs):
            if not (found := self._names_of(WRAPPERS.sub("", sent))):
                continue
            whole = _on_host(sent, given)
            if may_change and not getattr(given, "is_cuda", False):
                _check_room(whole.nbytes)
                whole = whole.copy()
            for name, values in zip(found, self._parts(sent, found, whole), strict=True):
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
        _check_room(sum(values.nbytes for name, values in tensors.items() if name not in self._loaded.source.replaced))
        return tensors, names

    def _names_of(self, sent: str) -> list[str]:
        """The checkpoint's tensors that one of Transformers' stands for. Empty for one that the model never uses."""
        registry, (module, _, role) = self._loaded.registry, sent.rpartition(".")
        if (name := registry.saved_as.get(sent, sent)) in registry.shapes:
            return [name]
        prefix, _, rest = sent.partition(".")
        if (found := self._base.find(module, role)) and (found != rest or prefix in self._bodies):
            return [found]
        if sent == "lm_head.weight" and registry.head is not None:
            return [registry.head.origins[0].name]
        if parts := stacked_matrices(sent, self._base.find):
            return parts
        if self._base.never_runs(sent) or self._is_unread(sent):
            return []
        remedy = f"use Transformers' names or the checkpoint's, such as {next(reversed(registry.shapes))}"
        if sent.startswith("base_model.") or ".lora_" in sent:
            remedy = "send a PEFT model's weights after merge_and_unload, or pass its adapter as a lora_request"
        raise InvalidInputError(f"{self._name} has no tensor {checks.quoted(sent)}: {remedy}.", FIELD)

    def _is_unread(self, name: str) -> bool:
        """Whether a tensor is in the checkpoint, and loading skipped it. A quantised matrix's parts count as read."""
        if not any(own.bits for own in self._loaded.registry.stored_types.values()):
            with suppress(CheckpointError, OSError):
                return name in self._loaded.source
        return False

    def _parts(self, sent: str, names: list[str], values: Array) -> Iterable[Array]:
        """A stack of experts is cut into the checkpoint's matrices."""
        if len(names) == 1 and not (STACK.fullmatch(sent) and len(self._loaded.registry.shapes[names[0]]) == 2):
            return [values]
        rows, width = self._loaded.registry.shapes[names[0]]
        if values.ndim != 3 or values.shape[2] != width or values.size != len(names) * rows * width:
            expected = f"a stack of {len(names)} matrices of the shape {[rows, width]}"
            raise checks.invalid(sent, expected, list(values.shape))
        return list(values.reshape(-1, rows, width))

    def _shaped(self, sent: str, name: str, values: Array) -> Array:
        registry = self._loaded.registry
        shape, may_be_transposed = registry.shapes[name], registry.transposes_stacks and name in registry.transposed
        if may_be_transposed and values.shape == (shape[0], shape[2], shape[1]):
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
        """Refuses NaN, infinity and values too large for the format. One pass over the rows' norms clears most."""
        registry, rows = self._loaded.registry, values.reshape(-1, values.shape[-1] if values.ndim else 1)
        if (squares := self._loaded.kernels.sum_squares(rows)).max() <= LARGEST_WEIGHT**2:
            return
        stored = registry.stored_types[name]
        peak = float(np.abs(to_float32(rows[~(squares <= LARGEST_WEIGHT**2)])).max())
        is_narrow = stored.bits or stored.dtype == FLOAT16 or any(own.is_rounded for own in registry.users([name]))
        if not peak <= (LARGEST_WEIGHT if is_narrow else 3e38):
            cause = f"{peak:g}, which its format cannot hold" if math.isfinite(peak) else "NaN or infinity"
            raise InvalidInputError(f"{sent} holds {cause}: send finite weights of a usual size.", FIELD)


def _check_room(needed: int) -> None:
    if needed > UNCOUNTED_BYTES and needed > (available := machine.available_memory()):
        sizes = f"{needed >> 20} MiB, and {available >> 20} MiB of memory is available"
        raise InvalidInputError(f"A copy of these weights needs {sizes}: make the KV cache smaller.", FIELD)


def _may_reuse_memory(pairs: Any) -> bool:
    """A generator may overwrite one tensor to make the next, as trainers that gather shards into a buffer do."""
    return not isinstance(pairs, Collection) and getattr(pairs, "__qualname__", "") != "Module.named_parameters"


def _listed(pairs: Any) -> Iterator[tuple[str, Any]]:
    expected = "pairs of a name and a tensor, or a dictionary of them"
    if isinstance(pairs, str | bytes) or hasattr(pairs, "shape") or not isinstance(pairs, Iterable):
        raise checks.invalid(FIELD, expected, type(pairs))
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[0], str):
            raise checks.invalid(FIELD, expected, pair)
        yield pair[0], pair[1]


def _on_host(name: str, given: Any) -> Array:
    """A caller's tensor as a NumPy array, which shares its memory where it can."""
    if isinstance(values := as_tensor(name, given), np.ndarray):
        return values
    from spanwise.kernels.torch_arrays import to_array  # the caller has imported PyTorch

    return to_array(values if values.element_size() > 1 else values.float())


def _are_equal(first: Array, second: Array) -> bool:
    if first.__array_interface__ == second.__array_interface__:  # a tied matrix, under both its names
        return True
    return np.array_equal(to_float32(first), to_float32(second))
