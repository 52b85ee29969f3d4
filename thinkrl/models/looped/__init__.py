"""Looped models."""
