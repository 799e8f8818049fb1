"""Stand-ins for the libraries that are slow to import and that generating text does not need.

`torch` and `Image` (Pillow's module) import the real module when one of their attributes is first read. Annotations
that name them must be strings, which `typing.get_type_hints` can still resolve.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeGuard

__all__ = ["Image", "is_gpu_fault", "is_image", "is_tensor", "torch"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # tools such as `inspect` and `copy` probe for these
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
    from PIL import Image
else:
    torch, Image = _LazyModule("torch"), _LazyModule("PIL.Image")


def is_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    return _is_instance(value, "torch", "Tensor")


def is_image(value: object) -> "TypeGuard[Image.Image]":
    return _is_instance(value, "PIL.Image", "Image")


def is_gpu_fault(error: BaseException) -> bool:
    return _is_instance(error, "torch", "AcceleratorError")


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: a class that nobody has imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
