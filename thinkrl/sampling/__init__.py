"""Samplers: tokens in, tokens out."""

from thinkrl.sampling.denoising import DenoisingSampler
from thinkrl.sampling.local import LocalSampler
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams

__all__ = ["DenoisingSampler", "LocalSampler", "Request", "Sampler", "SamplingParams"]
