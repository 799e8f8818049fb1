# An import path of vLLM's, from the table in spanwise/compat/paths.py.
from spanwise.engine.request_logger import RequestLogger as RequestLogger

__all__ = ["RequestLogger"]
