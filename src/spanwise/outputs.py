"""An import path of vLLM's."""

from spanwise.core.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
