"""Moved."""

from thinkrl.data.tasks.arithmetic import *  # noqa: F403
