"""An import path of vLLM's."""

from spanwise.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
