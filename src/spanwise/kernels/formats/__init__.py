"""Weights as checkpoints store them, and the formats that kernels read them in."""
