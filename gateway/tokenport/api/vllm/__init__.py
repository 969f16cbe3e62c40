"""vLLM's own routes: tokenising, token-level generation, and the control routes of trainers."""
