"""The version of ThinkRL."""

__version__ = "0.1.0"
