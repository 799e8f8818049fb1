"""Guesses at the next tokens, which one forward pass then checks."""
