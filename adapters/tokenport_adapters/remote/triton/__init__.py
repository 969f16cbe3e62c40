"""Triton Inference Server, and the model contracts that it can be serving."""
