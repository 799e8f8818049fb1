"""The HTTP protocol, over `AsyncLLM`, and the batch files that run through its routes."""
