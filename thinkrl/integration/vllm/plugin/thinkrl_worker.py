"""What a trainer can ask of vLLM's workers, beyond vLLM's own routes."""

import torch


class WorkerExtension:
    """vLLM mixes this into its worker, and `/collective_rpc` calls its methods."""

    device: torch.device

    def thinkrl_gpu_uuid(self) -> str:
        """Name the worker's GPU in a way that no CUDA_VISIBLE_DEVICES changes."""
        return str(torch.cuda.get_device_properties(self.device).uuid)
