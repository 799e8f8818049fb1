"""One token budget a step, over a pool of cache blocks. No tensors."""
