"""vLLM's OpenAI server: one that is running, or one that the gateway starts."""
