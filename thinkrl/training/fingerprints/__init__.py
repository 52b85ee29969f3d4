"""Hashes of what a run reads besides its config: weights, rows and code."""
