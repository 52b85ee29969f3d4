"""Moved."""

from thinkrl.data.tasks.sorting import *  # noqa: F403
