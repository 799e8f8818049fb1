"""The OpenAI-compatible HTTP server, which is a client of `AsyncLLM`, and the runner of batch files."""
