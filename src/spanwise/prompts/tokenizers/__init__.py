"""Tokenizers, from whichever files a checkpoint has."""
