"""The kinds of model that can be trained."""

from thinkrl.registry.base import Registry

FAMILY_REGISTRY = Registry(
    "family",
    {
        "diffusion": "thinkrl.models.diffusion.family:DiffusionFamily",
        "looped": "thinkrl.models.looped.family:LoopedFamily",
        "vision": "thinkrl.models.vision.family:VisionFamily",
    },
    plural="families",
)
