"""Moved."""

from thinkrl.data.tasks.choices import *  # noqa: F403
