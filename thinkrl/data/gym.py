"""Moved."""

from thinkrl.data.tasks.gym import *  # noqa: F403
