"""The transformers runner."""
