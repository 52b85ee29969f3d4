"""The version of ThinkRL."""

__version__ = "0.2.0"
