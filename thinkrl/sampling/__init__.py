"""Samplers: tokens in, tokens out."""

from thinkrl.sampling.denoising import DenoisingSampler
from thinkrl.sampling.local import LocalSampler
from thinkrl.sampling.sampler import DenoisingConfig, Request, Sampler, SamplingParams
from thinkrl.sampling.vision import VisionSampler

__all__ = [
    "DenoisingConfig",
    "DenoisingSampler",
    "LocalSampler",
    "Request",
    "Sampler",
    "SamplingParams",
    "VisionSampler",
]
