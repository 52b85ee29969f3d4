"""Looped models as a family."""

from thinkrl.models.family import Family


class LoopedFamily(Family):
    """Looped models."""

    name = "looped"
