"""Adapters: how a caller names one, and how the engine holds it."""
