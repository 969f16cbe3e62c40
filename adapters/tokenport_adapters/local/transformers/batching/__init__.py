"""Continuous batching for causal models: their caches, how batches are padded, and the runner."""
