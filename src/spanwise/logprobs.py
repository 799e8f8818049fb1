"""An import path of vLLM's."""

from spanwise.outputs import Logprob

__all__ = ["Logprob"]
