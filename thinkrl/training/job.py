"""Joining the processes that a launcher started, and checking that they do what was asked."""

import atexit
import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist

from thinkrl.engine.base import EngineFactory
from thinkrl.engine.ddp import DDPEngine
from thinkrl.engine.layout import Layout, Meshes, make_meshes
from thinkrl.engine.model_parallel import check_layout
from thinkrl.engine.optimizers.building import OptimizerFactory
from thinkrl.engine.optimizers.precision import check_precision
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.engine.zero_config import deepspeed_settings
from thinkrl.models.loading.devices import choose_device
from thinkrl.models.loading.sharded import loading_sharded
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import adapter_method
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError, ThinkRLError, first_line
from thinkrl.utils.imports import require_extra
from thinkrl.utils.logging import logger

Strategy = Literal["single", "ddp", "fsdp", "deepspeed"]

_LAUNCH = "torchrun --nproc_per_node N -m thinkrl train --config FILE"
_UNSUPPORTED_LAUNCHES = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "FSDP_OFFLOAD_PARAMS": "FSDP's offloading (DeepSpeed's works)",
}
_LAUNCH_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8"}


class Placement(NamedTuple):
    """How a run's models come onto their devices.

    Attributes:
        make_engine: What applies the gradients, and may shard the models.
        meshes: If it does, those of plain FSDP: for loading, and for reward models.
    """

    make_engine: EngineFactory
    meshes: Meshes | None = None

    def loading(self) -> AbstractContextManager[None]:
        """Enclose the loading of the models, which all ranks must do together."""
        return nullcontext() if self.meshes is None else loading_sharded(self.meshes.world)


@dataclass(frozen=True)
class Job:
    """The processes of a run, and how they divide the model."""

    ranks: Ranks
    strategy: Strategy

    @classmethod
    def join(cls, config: Config) -> "Job":
        """Connect to the other processes, if there are any. Only the main one goes on logging.

        Raises:
            InputError: The config and the launcher ask for different things.
        """
        num_processes = int(os.environ.get("WORLD_SIZE", "1"))
        layout_of(config).check(num_processes)
        strategy = _choose_strategy(config.train.strategy, num_processes)
        if strategy == "single":
            return cls(ALONE, strategy)
        if strategy == "deepspeed":
            require_extra("deepspeed", extra="deepspeed")
        if ":" in config.model.device and num_processes > 1:
            raise InputError(
                f"model.device is {config.model.device}, but each process needs a device of its "
                "own. Use auto, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        # accelerate launch sets it, and transformers then leaves weights at zero on all but one
        # rank, for a broadcast that only its own trainer makes. Here each rank reads its own.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
        on_cpu = choose_device(config.model.device.replace("cuda", "auto")).type == "cpu"
        ranks = _connect(on_cpu, config.train.rank_timeout)
        if ranks.count != num_processes:
            raise ThinkRLError(f"{num_processes} processes started, but {ranks.count} joined.")
        if not ranks.is_main:
            logger.setLevel(logging.ERROR)
        return cls(ranks, strategy)

    @contextmanager
    def leaving_cleanly(self) -> Iterator[None]:
        """Have the process end its connections when it exits, unless the block fails.

        NCCL's orderly shutdown waits for the other ranks, which may be waiting for this one.
        """
        atexit.unregister(_disconnect)
        yield
        if self.strategy != "single":
            atexit.register(_disconnect)

    def check_division(self, config: Config, model: ModelSource) -> None:
        """Refuse a layout that does not suit a model that is only scored, such as a teacher."""
        scored = config.model_copy(update={"model": model.settings, "peft": None})
        _check_division(scored, model, method := adapter_method(model))
        if self.strategy == "fsdp":
            _refuse_quantized(method, "FSDP")

    def plan(self, config: Config, model: ModelSource) -> Placement:
        """Refuse what the strategy cannot do, and say how the model loads. Nothing is loaded."""
        _check_precision(model.compute_dtype)
        options: dict[str, Any] = {"ranks": self.ranks, "device": model.device}
        method = adapter_method(model, config.peft)
        _check_division(config, model, method)
        OptimizerFactory(config.algorithm, config.optimizer).check(model.device)
        check_precision(config.optimizer, model.compute_dtype, is_adapted=method is not None)
        if self.strategy in ("single", "ddp"):
            return Placement(partial(DDPEngine, ranks=self.ranks))
        if not config.optimizer.is_default:
            raise InputError(
                f"optimizer: {self.strategy} shards only adamw with float32 weights, and not "
                f"{config.optimizer.label}. Remove the section, or set train.distributed=ddp."
            )
        timeout = config.train.rank_timeout
        meshes_of = partial(make_meshes, device_type=model.device.type, timeout_seconds=timeout)
        if self.strategy == "fsdp":
            from thinkrl.engine.fsdp import FSDPEngine

            _refuse_quantized(method, "FSDP")
            make_engine = partial(FSDPEngine, **options, meshes=meshes_of(layout_of(config)))
            return Placement(make_engine, meshes_of(Layout()))
        from thinkrl.engine.zero import DeepSpeedEngine

        own, stage = _deepspeed_request(config)
        settings = deepspeed_settings(own, stage, config.algorithm, model.compute_dtype)
        shards_weights = settings["zero_optimization"]["stage"] == 3
        if shards_weights:
            _refuse_quantized(method, "ZeRO-3")
        if method == "adalora":
            raise InputError(
                "AdaLoRA prunes by whole gradients, which DeepSpeed never holds. "
                "Use train.distributed=fsdp or ddp."
            )
        factory = partial(DeepSpeedEngine, **options, settings=settings)
        return Placement(factory, meshes_of(Layout()) if shards_weights else None)


def layout_of(config: Config) -> Layout:
    """Return the layout that the `train` section names."""
    train = config.train
    return Layout(
        train.tensor_parallel, train.expert_parallel, train.context_parallel, train.replicas
    )


def _check_division(config: Config, model: ModelSource, method: str | None) -> None:
    """Refuse a layout that does not suit the model or its adapter."""
    layout = layout_of(config)
    if layout.ranks_per_pass == layout.expert == 1:
        return
    if layout.expert > 1 and method is not None:
        raise InputError(
            "train.expert_parallel does not work with an adapter. Remove the key: FSDP shards the "
            "experts of its base."
        )
    if layout.tensor > 1 and method not in (None, "lora"):
        raise InputError(
            f"train.tensor_parallel cannot divide a {method} adapter. Use peft.method=lora, or "
            "remove the key."
        )
    has_prefix = config.peft is not None and config.peft.prefix_length
    if layout.context > 1 and (has_prefix or not config.model.fast_path):
        cause = f"peft.method={method}" if has_prefix else "model.fast_path=false"
        raise InputError(
            f"train.context_parallel needs the fast path, which {cause} rules out. Remove either."
        )
    check_layout(model.skeleton(model.language_class, model.architecture), layout)


def _choose_strategy(wanted: str, num_processes: int) -> Strategy:
    for variable, what in _UNSUPPORTED_LAUNCHES.items():
        if _is_set(variable):
            raise InputError(f"accelerate launch asks for {what}, which ThinkRL lacks. Drop it.")
    if _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise InputError(
            "accelerate launch asks for tensor or context parallelism. Drop its flags, and set "
            "train.tensor_parallel or train.context_parallel."
        )
    launched = [name for name in ("fsdp", "deepspeed") if _is_set(f"ACCELERATE_USE_{name.upper()}")]
    if launched and wanted not in ("auto", launched[0]):
        raise InputError(
            f"train.distributed is {wanted}, but accelerate launch asks for {launched[0]}. "
            "Make them agree, or set train.distributed=auto."
        )
    strategy = launched[0] if launched else wanted
    if strategy == "auto":
        return "ddp" if num_processes > 1 else "single"
    # DeepSpeed's offloading is of use to a single process too, but it needs a launcher.
    if num_processes == 1 and not (strategy == "deepspeed" and "LOCAL_RANK" in os.environ):
        raise InputError(
            f"{strategy} was asked for, but there is only one process. Start several with "
            f"`{_LAUNCH}` (accelerate launch --cpu starts only one), or set train.distributed=auto."
        )
    return cast(Strategy, strategy)


def _disconnect() -> None:
    make_meshes.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _connect(on_cpu: bool, timeout_seconds: float) -> Ranks:
    from accelerate import PartialState

    timeout = timedelta(seconds=timeout_seconds)
    try:
        PartialState(cpu=on_cpu, timeout=timeout, **({"backend": "gloo"} if on_cpu else {}))
    except (ValueError, RuntimeError) as error:
        raise ThinkRLError(
            f"The processes could not connect: {error} Start them with `{_LAUNCH}`."
        ) from error
    if not dist.is_initialized():
        return ALONE
    # Gloo's threads end only with the last reference to their group. One that is still freeing
    # the last message when Python shuts down aborts the process, so torch alone holds the groups.
    try:
        groups = [weakref.ref(dist.new_group(backend="gloo", timeout=timeout)) for _ in range(2)]
    except RuntimeError as error:
        raise ThinkRLError(
            f"The processes could not reach each other over gloo ({first_line(error)}). On several "
            "nodes, set GLOO_SOCKET_IFNAME to the network interface that joins them, such as eth0."
        ) from error
    return Ranks(dist.get_rank(), dist.get_world_size(), *groups)


def _deepspeed_request(config: Config) -> tuple[Any, int | None]:
    """Return the DeepSpeed config and stage that the `train` section or the launcher names."""

    def launched(name: str) -> str | None:
        value = os.environ.get(f"ACCELERATE_DEEPSPEED_{name}", "none")
        return None if value.lower() == "none" else value

    train, file, stage = config.train, launched("CONFIG_FILE"), launched("ZERO_STAGE")
    offloads = {
        f"offload_{what}": {"device": device}
        for what in ("optimizer", "param")
        if (device := launched(f"OFFLOAD_{what.upper()}_DEVICE"))
    }
    own = Path(file) if file else {"zero_optimization": offloads} if offloads else None
    if (own and train.deepspeed_config) or (stage and train.zero_stage not in (None, int(stage))):
        raise InputError("Both the train section and accelerate launch set up DeepSpeed. Use one.")
    return own or train.deepspeed_config, int(stage) if stage else train.zero_stage


def _check_precision(compute_dtype: torch.dtype) -> None:
    wanted = _LAUNCH_PRECISIONS.get(os.environ.get("ACCELERATE_MIXED_PRECISION", "no"))
    actual = str(compute_dtype).removeprefix("torch.")
    if wanted not in (None, actual):
        raise InputError(
            f"accelerate launch asks for {wanted}, but the model computes in {actual}. "
            "Drop --mixed_precision, and choose the precision with model.dtype."
        )


def _refuse_quantized(method: str | None, strategy: str) -> None:
    if method == "qlora":
        raise InputError(
            f"{strategy} cannot shard QLoRA's 4-bit weights. Use train.distributed=ddp, or "
            "peft.method=lora."
        )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
