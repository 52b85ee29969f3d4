"""Applying gradients: on one device, or under DDP, FSDP or DeepSpeed."""
