"""Decoders, one file for each family."""
