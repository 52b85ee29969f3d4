"""The policies that score token sequences with a transformers model."""
