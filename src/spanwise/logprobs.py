"""An import path of vLLM's."""

from spanwise.core.outputs import Logprob

__all__ = ["Logprob"]
