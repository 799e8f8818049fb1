"""`Logprob`, at the import path that vLLM gives it."""

from spanwise.outputs import Logprob

__all__ = ["Logprob"]
