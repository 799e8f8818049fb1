"""Import paths of vLLM's."""
