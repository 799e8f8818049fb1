"""What only vLLM's programs need: its import paths, options, helpers and internals, each a thin layer over the API."""
