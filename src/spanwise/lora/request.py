"""An import path of vLLM's."""

from spanwise.core.adapters import LoRARequest

__all__ = ["LoRARequest"]
