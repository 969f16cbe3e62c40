"""Images in a request: getting them, checking them, and placing them in the prompt."""
