"""Segments satellite scenes of any size. It needs the `geo` extra."""

from importlib.util import find_spec

from spanwise.core.errors import InvalidInputError


def require_extra() -> None:
    """Raises an error that gives the install command if the `geo` extra is missing."""
    if not find_spec("rasterio"):
        raise InvalidInputError("Scenes need the geo extra: run pip install '.[geo]' in Spanwise's folder.", "data")
