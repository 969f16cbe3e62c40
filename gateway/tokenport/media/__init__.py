"""Multimodal input: fetching and decoding images, sound and video, and placing them in a prompt."""
