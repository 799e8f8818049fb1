"""Images, embeddings and tensors in a prompt."""
