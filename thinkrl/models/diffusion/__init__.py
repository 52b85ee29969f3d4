"""Masked diffusion language models. Importing `family` registers them with the Auto classes."""
