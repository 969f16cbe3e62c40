"""Chooses a replica for a request, queues it, and moves it when its replica fails."""
