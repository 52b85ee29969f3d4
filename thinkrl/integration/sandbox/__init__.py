"""The sandbox in which a model's programs run."""
