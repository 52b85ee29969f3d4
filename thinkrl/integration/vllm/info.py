"""How a vLLM server was started, and whether it can be trained against."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from thinkrl.integration.vllm.config import VLLMConfig
from thinkrl.integration.vllm.connection import Connection
from thinkrl.integration.vllm.server import NCCL_EXTENSION
from thinkrl.utils.errors import InputError

# All the servers are sent the same tensors, and held to the same limit on the probe.
_ALIKE = ("device", "dtype", "is_quantized", "transport", "logprobs_mode")


@dataclass(frozen=True)
class ServerInfo:
    """What a server says about itself.

    Attributes:
        context_length: The most tokens in a prompt and its completion together.
        device: The kind of device that it runs on, such as cuda or cpu.
        dtype: The precision that it computes in.
        is_quantized: Whether it rounds its weights or its cache further.
        transport: How it receives weights, or None if it does not.
        logprobs_mode: vLLM's name for the stage at which log-probs are taken.
        gpus: The UUIDs of its GPUs, if `thinkrl serve` started it for NCCL.
        max_lora_rank: The highest rank of an adapter that it applies to all layers, or 0.
        num_engines: The data-parallel ranks that its requests can go to.
        has_other_engines: Whether further ranks of that group are behind other addresses.
    """

    context_length: int
    device: str
    dtype: torch.dtype
    is_quantized: bool
    transport: str | None
    logprobs_mode: str
    gpus: tuple[str, ...] = ()
    max_lora_rank: int = 0
    num_engines: int = 1
    has_other_engines: bool = False

    @classmethod
    def read(cls, connection: Connection) -> "ServerInfo":
        """Ask the server.

        :meta private:
        """
        phase = "describing itself"
        served = connection.call("GET /v1/models", phase)["data"][0]
        config = connection.call("GET /server_info?config_format=json", phase)["vllm_config"]
        model, cache = config["model_config"], config["cache_config"]["cache_dtype"]
        lora, parallel, gpus = config["lora_config"], config["parallel_config"], ()
        num_engines = size = parallel["data_parallel_size"]
        if parallel["data_parallel_external_lb"] or parallel["data_parallel_hybrid_lb"]:
            num_engines = parallel["data_parallel_size_local"]
        if parallel["worker_extension_cls"] == NCCL_EXTENSION:
            method = {"method": "thinkrl_gpu_uuid"}
            gpus = connection.call("POST /collective_rpc", phase, method)["results"]
        return cls(
            context_length=served["max_model_len"],
            device=str(config["device_config"]["device"]),
            dtype=getattr(torch, model["dtype"].removeprefix("torch.")),
            is_quantized=bool(model["quantization"]) or cache not in ("auto", "bfloat16"),
            transport=(config["weight_transfer_config"] or {}).get("backend"),
            logprobs_mode=model["logprobs_mode"],
            gpus=tuple(gpus),
            # Under --lora-target-modules, it would pass over the rest of an adapter in silence.
            max_lora_rank=lora["max_lora_rank"] if lora and not lora.get("target_modules") else 0,
            num_engines=num_engines,
            has_other_engines=num_engines < size,
        )

    @classmethod
    def common(cls, by_url: Mapping[str, "ServerInfo"]) -> "ServerInfo":
        """Describe several servers as one, with the lowest of their limits.

        :meta private:
        """
        (first_url, first), infos = next(iter(by_url.items())), by_url.values()
        for url, info in by_url.items():
            for name in _ALIKE:
                if getattr(info, name) != getattr(first, name):
                    raise InputError(
                        f"The vLLM servers differ in {name}: {getattr(first, name)} at "
                        f"{first_url}, and {getattr(info, name)} at {url}. Start them alike."
                    )
        return replace(
            first,
            context_length=min(info.context_length for info in infos),
            gpus=tuple(gpu for info in infos for gpu in info.gpus),
            max_lora_rank=min(info.max_lora_rank for info in infos),
            num_engines=sum(info.num_engines for info in infos),
            has_other_engines=any(info.has_other_engines for info in infos),
        )

    def check_length(self, length: int, config: VLLMConfig) -> None:
        """Refuse a sequence that does not fit: vLLM would silently truncate its completion.

        :meta private:
        """
        if length > self.context_length:
            more = f"Start the one at {config.url} with a larger --max-model-len"
            if config.colocate:
                more = "That is the most that the model and its KV cache hold. Free some memory"
            raise InputError(
                f"A prompt and its completion may take {length} tokens, but the vLLM server's "
                f"context is {self.context_length}. {more}, or lower rollout.max_new_tokens or "
                "the length of the prompts."
            )
