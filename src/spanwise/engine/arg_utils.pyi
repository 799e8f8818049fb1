# An import path of vLLM's, from the table in spanwise/compat/paths.py.
from spanwise.options import AsyncEngineArgs as AsyncEngineArgs
from spanwise.options import EngineArgs as EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
