"""Watching a run: progress, trackers, profiles, and the diagnosis of its metrics."""
