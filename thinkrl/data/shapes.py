"""Moved."""

from thinkrl.data.tasks.shapes import *  # noqa: F403
