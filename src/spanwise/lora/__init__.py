"""vLLM's import path for adapter requests."""
