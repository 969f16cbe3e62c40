"""Transcription by Whisper, run above the pool as one sequence for each window of sound."""
