"""An OpenAI-compatible gateway: one request means one thing, whichever engine answers."""
