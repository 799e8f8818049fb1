"""The bookkeeping of the KV cache: what layers declare, the block pool, and a manager for each kind. No tensors."""
