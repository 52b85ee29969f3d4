"""Rewards that run the program in a completion: `code` and `speedup`."""
