"""An import path of vLLM's."""

from spanwise.engine.async_llm import AsyncLLM

AsyncLLMEngine = AsyncLLM
