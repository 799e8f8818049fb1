"""`Steering`: an edit of the residual stream, for one request."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks

MODES = ("add", "project_out", "replace")
REGIONS = ("all", "prompt", "output")
MAX_EDITS = 1024
MAX_SCALE = 1e30

Mode = Literal["add", "project_out", "replace"]
Positions = Literal["all", "prompt", "output"] | Iterable[int]


@dataclass(frozen=True, eq=False, repr=False)
class Steering:
    """Edits the input of `layer`, which is numbered as `hidden_layers` are. See docs/inside.md.

    With x the state, "add" gives `x + scale * vector`, "replace" gives `scale * vector`, and "project_out" takes away
    `scale` times the part of x that lies along the vector.
    """

    vector: Any
    """`[hidden size]`, or `[positions, hidden size]` with a row for each position. It is kept as a float32 copy."""
    layer: int
    scale: float = 1.0
    mode: Mode = "add"
    positions: Positions = "all"
    """A list counts from the prompt's start or, with negative numbers, back from its end."""
    _: KW_ONLY
    before_norm: bool = False
    """If `layer` is one past the last, edits the state before the final norm, and not after it."""
    digest: bytes = field(init=False)
    """A hash of the vector."""

    def __post_init__(self) -> None:
        values = _checked_vector(self.vector)
        checks.choice("steering's mode", self.mode, MODES)
        checks.choice("steering's before_norm", self.before_norm, (True, False))
        if self.mode == "project_out" and not values.any(-1).all():
            raise InvalidInputError("steering cannot project out a vector of zeros: give it a direction.", "steering")
        checked = {
            "vector": values,
            "digest": hashlib.sha256(values.data).digest(),
            "layer": checks.integer("steering's layer", self.layer, -(2**31), 2**31),
            "scale": checks.number("steering's scale", self.scale, -MAX_SCALE, MAX_SCALE),
            "positions": _checked_positions(self.positions),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        scale: float = 1.0,
        mode: Mode = "add",
        positions: Positions = "all",
        layers: Iterable[int] | None = None,
    ) -> list["Steering"]:
        """Reads a control vector of llama.cpp or repeng, as one edit for each of its layers, or of these `layers`.

        The file's `direction.N` edits the output of block N, so its `layer` is N + 1.
        """
        directions, positions = _read_directions(path), _checked_positions(positions)
        chosen = sorted(directions) if layers is None else checks.items("layers", layers, "layer numbers")
        for layer in chosen:
            if layer not in (held := sorted(directions)):
                problem = f"{os.fspath(path)} has no direction for layer {checks.shown(layer)}"
                raise checks.refusal("layers", problem, f"choose layers among {held}")
        return [cls(directions[layer], layer, scale, mode, positions, before_norm=True) for layer in chosen]

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("layer", "scale", "mode", "positions"))
        return f"Steering(vector of shape {list(self.vector.shape)}, {settings})"


def checked_steering(value: Any) -> list[Steering] | None:
    """Takes None, one edit or a list of them, in which a result of `Steering.load` may stand for its edits."""
    if value is None:
        return None
    items = [value] if isinstance(value, Steering) else checks.items("steering", value, "Steering objects")
    edits = [edit for item in items for edit in (item if isinstance(item, list | tuple) else [item])]
    if len(edits) > MAX_EDITS:
        raise InvalidInputError(f"steering holds {len(edits)} edits: send at most {MAX_EDITS}.", "steering")
    for edit in edits:
        if not isinstance(edit, Steering):
            raise checks.invalid("steering", "a list of Steering objects", edit)
    return edits


def _checked_vector(vector: Any) -> Any:
    import numpy as np  # `spanwise --help` imports this file, and needs none

    from spanwise.utils.float_arrays import as_tensor, finite_copy
    from spanwise.utils.lazy_imports import is_tensor

    if isinstance(vector, list | tuple):
        try:
            vector = np.array([row.tolist() if is_tensor(row) else row for row in vector], np.float64)
        except (TypeError, ValueError):
            raise checks.invalid("steering's vector", "numbers, in rows of one length", vector) from None
    shape = (vector := as_tensor("steering's vector", vector)).shape
    if not shape or 0 in shape or shape[:-2] not in ((), (1,)):
        raise checks.invalid("steering's vector", "of shape [hidden size] or [positions, hidden size]", list(shape))
    values = finite_copy("steering's vector", vector).reshape(shape[-2:])
    values.flags.writeable = False  # the prefix cache knows it by its digest
    return values


def _checked_positions(positions: Any) -> Any:
    field = "steering's positions"
    if isinstance(positions, str):
        return checks.choice(field, positions, REGIONS)
    if not (listed := checks.items(field, positions, f"positions, or one of {', '.join(REGIONS)}")):
        raise checks.refusal(field, f"{field} are an empty list", "list at least one position")
    return tuple(checks.integer(field, position, -(2**31), 2**31) for position in listed)


def _read_directions(path: str | os.PathLike[str]) -> dict[int, Any]:
    """A control vector's directions, by the layers whose inputs they edit."""
    from gguf import GGUFReader  # which is slow to import

    try:
        tensors = GGUFReader(path).tensors
    except (OSError, ValueError, LookupError) as error:
        raise InvalidInputError(f"{os.fspath(path)} cannot be read as a GGUF file: {error}", "path") from error
    numbers = [re.fullmatch(r"direction\.(\d+)", tensor.name) for tensor in tensors]
    if not tensors or not all(numbers):
        message = f"{os.fspath(path)} is not a control vector: name a file whose tensors are all called direction.N."
        raise InvalidInputError(message, "path")
    return {int(number[1]) + 1: tensor.data for number, tensor in zip(numbers, tensors, strict=True) if number}
