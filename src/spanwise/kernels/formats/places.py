"""The rows or columns of a stored matrix that are in use. They stay a range while they can, so cuts copy nothing."""

import numpy as np

from spanwise.kernels.dtypes import Array

Index = slice | Array
Places = range | Array


def cut(places: Places, index: Index) -> Places:
    return places[index] if isinstance(index, slice) else as_array(places)[index]


def as_index(places: Places) -> Index:
    return slice(places.start, places.stop, places.step) if isinstance(places, range) else places


def as_array(places: Places) -> Array:
    return np.arange(places.start, places.stop, places.step) if isinstance(places, range) else places
