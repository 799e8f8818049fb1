"""Loads a checkpoint, owns the caches and executes steps."""
