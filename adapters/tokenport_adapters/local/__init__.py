"""Engines that run in a child process: one scheduler and sampler over small runners."""
