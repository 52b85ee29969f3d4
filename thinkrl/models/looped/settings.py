"""The `model.looped` section of a config."""

from thinkrl.utils.settings import Settings


class LoopedSettings(Settings):
    """How a looped model runs."""
