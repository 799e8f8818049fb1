"""Spanwise under vLLM's name. Only `spanwise.as_vllm` puts this folder on the path."""

from typing import Any

import spanwise
from spanwise.compat import importer
from spanwise.compat.version import VERSION, VERSION_TUPLE

__version__, __version_tuple__, __all__ = VERSION, VERSION_TUPLE, spanwise.__all__

importer.install("vllm")


def __getattr__(name: str) -> Any:
    return getattr(spanwise, name) if name in __all__ else importer.submodule(__name__, name)
