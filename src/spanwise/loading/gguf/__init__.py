"""GGUF files, presented as the config and the tensors of a checkpoint in Transformers' format."""
