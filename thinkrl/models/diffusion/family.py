"""Diffusion models as a family."""

from thinkrl.models.family import Family


class DiffusionFamily(Family):
    """Diffusion models."""

    name = "diffusion"
