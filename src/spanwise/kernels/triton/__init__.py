"""The kernels for CUDA devices. Only `selection` imports them, and only when they will run."""
