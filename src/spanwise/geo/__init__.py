"""Segments satellite scenes of any size. It needs the `geo` extra."""

from importlib.util import find_spec

from spanwise.core.errors import InvalidInputError


def require_extra() -> None:
    if not find_spec("rasterio"):
        raise InvalidInputError("Scenes need the geo extra: run pip install '.[geo]' in Spanwise's folder.", "data")
