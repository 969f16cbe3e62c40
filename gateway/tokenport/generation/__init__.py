"""The main path: prompts become jobs, and steps become text. It knows nothing of HTTP."""
