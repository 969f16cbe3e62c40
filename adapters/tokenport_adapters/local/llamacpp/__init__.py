"""The llama.cpp runner."""
