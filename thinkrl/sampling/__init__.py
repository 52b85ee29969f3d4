"""Samplers: tokens in, tokens out."""

from thinkrl.sampling.denoising import DenoisingSampler
from thinkrl.sampling.denoising_config import DenoisingConfig
from thinkrl.sampling.local import LocalSampler
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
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
