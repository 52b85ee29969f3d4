"""The `model.diffusion` section of a config."""

from thinkrl.utils.settings import Settings


class DiffusionSettings(Settings):
    """How a diffusion model runs."""
