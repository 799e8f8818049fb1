"""Plumbing that knows nothing of models: checks, logging, the machine's limits and the memory budget."""
