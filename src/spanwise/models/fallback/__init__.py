"""Runs Transformers' decoders on Spanwise's kernels. No other package imports Transformers."""
