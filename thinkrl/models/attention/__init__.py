"""Attention and recurrent layers over a prefix tree."""
