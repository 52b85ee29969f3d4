"""Rehearsing a run, to find its faults before they cost anything."""
