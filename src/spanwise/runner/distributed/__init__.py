"""Tensor parallelism: other processes hold the decoder's layers and its keys and values, a share each."""
