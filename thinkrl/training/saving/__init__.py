"""The run folder: its logs, checkpoints and models, and resuming from it."""
