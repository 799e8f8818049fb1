"""The HTTP protocol, over `AsyncLLM`."""
