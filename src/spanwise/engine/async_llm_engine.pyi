# An import path of vLLM's, from the table in spanwise/compat/paths.py.
from spanwise.async_llm import AsyncLLM as AsyncLLM
from spanwise.async_llm import AsyncLLM as AsyncLLMEngine

__all__ = ["AsyncLLM", "AsyncLLMEngine"]
