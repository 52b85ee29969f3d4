"""Vision models as a family."""

from thinkrl.models.family import Family


class VisionFamily(Family):
    """Vision models."""

    name = "vision"
