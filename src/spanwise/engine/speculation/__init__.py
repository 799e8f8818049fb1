"""Speculative decoding: a proposer drafts the next tokens, and one forward pass verifies them."""
