"""One file a model family: embeddings in, hidden states out."""
