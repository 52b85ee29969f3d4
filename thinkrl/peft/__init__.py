"""Adapters, on the peft library."""
