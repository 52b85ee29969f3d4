"""The `rollout.denoising` section of a config."""

from thinkrl.utils.settings import Settings


class Denoising(Settings):
    """In which order a diffusion model fills in its answer."""
