"""Engines for Tokenport. The seam is `protocol`, `capabilities`, `errors` and `registry`."""
