"""Samplers: tokens in, tokens out."""

from thinkrl.sampling.local import LocalSampler
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams

__all__ = ["LocalSampler", "Request", "Sampler", "SamplingParams"]
