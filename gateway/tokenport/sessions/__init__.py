"""Recorded sessions: the exact tokens of an agent that sends only text."""
