"""An import path of vLLM's."""

from spanwise.options import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
