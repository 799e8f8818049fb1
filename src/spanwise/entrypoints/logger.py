"""An import path of vLLM's."""

from spanwise.engine.request_logger import RequestLogger

__all__ = ["RequestLogger"]
