"""Chooses a replica for a request, and holds it to the limits on waiting."""
