"""Building blocks that know their weights and call kernels."""
