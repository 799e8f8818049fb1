"""Spanwise under vLLM's name. Only `spanwise.as_vllm` puts this folder on the path."""

from typing import Any

import spanwise
from spanwise.compat import importer, version

__version__, __version_tuple__, __all__ = version.VERSION, version.VERSION_TUPLE, spanwise.__all__

importer.install("vllm")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'vllm' has no attribute {name!r}, as Spanwise has no counterpart")
    return getattr(spanwise, name)
