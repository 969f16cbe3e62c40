"""Speculative decoding: guessing tokens, which the model then checks in one forward pass."""
