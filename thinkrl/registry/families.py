"""The kinds of model that can be trained, and the in-process samplers that they name."""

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
SAMPLER_REGISTRY = Registry(
    "sampler",
    {
        "causal": "thinkrl.sampling.local:LocalSampler",
        "denoising": "thinkrl.sampling.denoising:DenoisingSampler",
        "vision": "thinkrl.sampling.vision:VisionSampler",
    },
)
