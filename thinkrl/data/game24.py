"""Moved."""

from thinkrl.data.tasks.game24 import *  # noqa: F403
