"""Checks a request's `Steering` against the model and the prompt, and turns it into the sequence's edits."""

import hashlib
from collections.abc import Mapping

import numpy as np

from spanwise.config import ModelShape
from spanwise.core.edits import Edit, Edits
from spanwise.core.errors import InvalidInputError
from spanwise.steering import Steering
from spanwise.utils import checks, preparation

MAX_EDITED_ROWS = 1 << 20  # of one request: its listed positions, and the rows that are each for one position
EDITED_ROW_BYTES = 512


def resolve_edits(steering: list[Steering], shape: ModelShape, prompt_length: int, max_length: int) -> Edits | None:
    """Validates a request's steering, and returns its edits. `max_length` is the longest its sequence can grow."""
    count = sum(_listed_rows(own) for own in steering)
    if count > MAX_EDITED_ROWS:
        problem = f"steering names {count} positions over all its edits, and the limit is {MAX_EDITED_ROWS}"
        raise checks.refusal("steering", problem, "edit fewer")
    preparation.hold(count * EDITED_ROW_BYTES, "steering")
    edits = [_edit(own, shape, prompt_length, max_length) for own in steering]
    return Edits(edits) if edits else None


def fits_any_prompt(steering: Steering) -> bool:
    """Whether an edit has neither listed positions nor per-position rows, which suit only one prompt."""
    return not _listed_rows(steering)


def _listed_rows(steering: Steering) -> int:
    if isinstance(steering.positions, tuple):
        return len(steering.positions)
    return len(steering.vector) if steering.vector.ndim == 2 and len(steering.vector) > 1 else 0


def _edit(steering: Steering, shape: ModelShape, prompt_length: int, max_length: int) -> Edit:
    count, vectors, digest, scale = shape.num_layers + 1, steering.vector, steering.digest, steering.scale
    place = checks.integer("steering's layer", steering.layer, -count, count - 1) % count
    if vectors.shape[-1] != shape.hidden_size:
        problem = f"steering's vector has a width of {vectors.shape[-1]}, and the model's is {shape.hidden_size}"
        raise checks.refusal("steering's vector", problem, "use a vector that was made for this model")
    vectors = vectors[0] if vectors.shape[:-1] == (1,) else vectors
    if steering.mode == "project_out":
        preparation.hold(vectors.nbytes, "steering")
        lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]
        vectors = np.divide(vectors, lengths, out=np.empty_like(vectors), casting="same_kind")
        digest = hashlib.sha256(digest).digest()
    factors = {"add": (1, scale, 0), "project_out": (1, 0, -scale), "replace": (0, scale, 0)}[steering.mode]
    positions = _positions(steering, len(vectors) if vectors.ndim == 2 else None, prompt_length, max_length)
    return Edit(place + (steering.before_norm and place == shape.num_layers), vectors, factors, digest, positions)


def _positions(steering: Steering, rows: int | None, prompt_length: int, max_length: int) -> range | Mapping[int, int]:
    """The positions to edit. `rows` is the number of vectors, if the edit has one for each position."""
    field, given = "steering's positions", steering.positions
    if not isinstance(given, str):
        listed = [checks.integer(field, position, -prompt_length, max_length - 1) for position in given]
        places = {position + prompt_length * (position < 0): row for row, position in enumerate(listed)}
        if len(places) < len(listed):
            raise checks.refusal(field, f"{field} name one position twice, in {checks.shown(listed)}", "list each once")
        _check_rows(rows, len(places), len(places), "it lists")
        return places
    region = range(prompt_length if given == "output" else 0, prompt_length if given == "prompt" else max_length)
    if given == "output" and not region:
        raise checks.refusal(
            "steering", 'steering has positions="output", and this request generates nothing', 'use "prompt"'
        )
    _check_rows(rows, 1 if given == "output" else prompt_length, len(region), f"{given!r} has")
    return region[:rows]


def _check_rows(rows: int | None, least: int, most: int, holder: str) -> None:
    if rows is not None and not least <= rows <= most:
        count = most if least == most else f"from {least} to {most}"
        message = f"steering's vector has {rows} rows, and {holder} {count} positions: give one row, or one for each."
        raise InvalidInputError(message, "steering")
