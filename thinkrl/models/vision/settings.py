"""The `model.vision` section of a config."""

from thinkrl.utils.settings import Settings


class VisionSettings(Settings):
    """How a vision model runs."""
