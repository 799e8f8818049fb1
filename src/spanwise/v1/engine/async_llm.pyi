# An import path of vLLM's, from the table in spanwise/compat/paths.py.
from spanwise.async_llm import AsyncLLM as AsyncLLM

__all__ = ["AsyncLLM"]
