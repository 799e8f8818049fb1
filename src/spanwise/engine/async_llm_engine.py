"""An import path of vLLM's."""

from spanwise.async_llm import AsyncLLM

AsyncLLMEngine = AsyncLLM
