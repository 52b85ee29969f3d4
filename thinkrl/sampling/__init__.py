"""Samplers: tokens in, tokens out."""

from thinkrl.sampling.denoising import DenoisingSampler
from thinkrl.sampling.denoising_settings import DenoisingSettings
from thinkrl.sampling.local import LocalSampler
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.sampling.vision import VisionSampler

__all__ = [
    "DenoisingSampler",
    "DenoisingSettings",
    "LocalSampler",
    "Request",
    "Sampler",
    "SamplingParams",
    "VisionSampler",
]
