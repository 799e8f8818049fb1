"""An import path of vLLM's."""

from spanwise.core.engine_args import EngineArgs

__all__ = ["EngineArgs"]
