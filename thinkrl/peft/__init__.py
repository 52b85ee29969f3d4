"""Adapters, on the peft library."""

from thinkrl.peft.adapters import load_for_inference, load_for_training
from thinkrl.peft.config import PeftConfig
from thinkrl.peft.merging import merged_tensors

__all__ = ["PeftConfig", "load_for_inference", "load_for_training", "merged_tensors"]
