"""Running the largest step of a run on sizes, with the code that `train` runs."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.diagnostics.disk import checkpoint_bytes, run_folder_bytes
from thinkrl.diagnostics.planning.batches import StepShape, made_up_batch
from thinkrl.diagnostics.planning.ranks import simulated_ranks
from thinkrl.diagnostics.planning.result import Usage, usable_bytes
from thinkrl.diagnostics.simulation.backend import simulate
from thinkrl.diagnostics.simulation.meter import Meter
from thinkrl.diagnostics.simulation.placeholders import HostOnSizes, SizesOnly, placeholder
from thinkrl.diagnostics.simulation.storages import NAME
from thinkrl.models.compatibility import open_paired
from thinkrl.models.loading.devices import auto_device
from thinkrl.models.loading.pretrained_config import stand_in_weights
from thinkrl.models.loading.source import ModelSource, noting_opened_models
from thinkrl.models.policies.budget import Workload
from thinkrl.peft.adapters import adapter_method, usable_length
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.training.building import algorithm_loader, bytes_beside
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.job import Job
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError
from thinkrl.utils.memory import DoesNotFitError

_PROCESSES_PER_NODE = 8
# The probes of a model compare real logits, of 60 tokens over a vocabulary of up to 270,000.
_VALUES_IN_PROBES = 2**24
_VALUES_IN_PASSES = 2**16
_SMALLEST_PLACEHOLDER = 2**14
# A column is there in the sampled batch, in its weighted rows, and in what is derived from it.
_COPIES_OF_A_COLUMN = 3


class Hardware(NamedTuple):
    """The number of cards, and the bytes of each; or no cards, and the bytes of the host."""

    gpus: int
    memory: int

    @property
    def available(self) -> int:
        """The bytes that tensors can take on a device."""
        return usable_bytes(self.memory) if self.gpus else self.memory


def rehearse(
    config: Config, hardware: Hardware, prompt_length: int | None, overrides: tuple[str, ...] = ()
) -> Usage:
    """Measure a config, to which `overrides` have been applied. See `simulate` for the process."""
    gc.collect()
    stand_in_weights.set(_placeholders)
    auto_device.set(NAME if hardware.gpus else "cpu")
    try:
        with ExitStack() as cleanup:
            return _Rehearsal(config, hardware, prompt_length, cleanup).run(overrides)
    except DoesNotFitError as error:
        return Usage(overrides, fits=False, refusal=str(error))


class _Rehearsal:
    def __init__(
        self, config: Config, hardware: Hardware, prompt_length: int | None, cleanup: ExitStack
    ) -> None:
        self._config, self._hardware, self._cleanup = config, hardware, cleanup
        self._sizes, self._host = SizesOnly(_VALUES_IN_PROBES), Meter()
        simulate(hardware.memory)
        self._job = _job(config, hardware.gpus)
        settings = config.model.model_copy(update={"device": "auto", "compile": False})
        self._config = config.model_copy(update={"model": settings})
        self._model = open_paired(settings, asked_by_run(config, self._job.strategy))
        if adapter_method(self._model, config.peft) == "qlora":
            import_module("bitsandbytes")
        card = simulate(hardware.memory, self._sizes)
        self._device = card.meter if hardware.gpus else self._host
        self._shape = StepShape.of(config, usable_length(self._model, config.peft), prompt_length)
        cleanup.enter_context(HostOnSizes(self._sizes, self._host))

    def run(self, overrides: tuple[str, ...]) -> Usage:
        config, model, shape = self._config, self._model, self._shape
        reserved = bytes_beside(model, _reward_models(config))
        algorithm = algorithm_loader(config, model, self._job)(Workload(shape.length, reserved))
        algorithm.num_updates = (
            config.algorithm.num_frozen_steps * config.algorithm.updates_per_step
        )
        reward_models = torch.empty(reserved, dtype=torch.uint8, device=model.device)
        columns = self._update_twice(algorithm)
        updating = self._device.peak + columns
        self._device.reset_peak()
        notes = [*self._notes(algorithm), *self._sample(algorithm)]
        sampling = self._device.peak if config.is_online else 0
        del reward_models
        saved = checkpoint_bytes(algorithm) if config.train.save_every else 0
        on_node = min(max(1, self._hardware.gpus), _PROCESSES_PER_NODE)
        # A checkpoint is written from a copy on the host, of which each process holds a share.
        own = max(self._host.peak, self._host.live + saved // self._job.ranks.count)
        return Usage(
            overrides,
            fits=max(sampling, updating) <= self._hardware.available,
            sampling=sampling,
            updating=updating,
            host=on_node * own if self._hardware.gpus else 0,
            disk=run_folder_bytes(config, algorithm),
            notes=tuple(notes),
        )

    def _update_twice(self, algorithm: Algorithm[Any]) -> int:
        """Return the bytes of the columns of the rows that were left out.

        Only the second update has the optimiser's state, and only a second pass has gradients.
        """
        shape, num_ranks = self._shape, self._job.ranks.count
        in_a_pass = max(1, algorithm.max_tokens_per_microbatch // shape.completion_length)
        num_rows = min(shape.num_rows, 2 * in_a_pass * num_ranks)
        vocab_size = self._model.architecture.get_text_config().vocab_size
        self._sizes.most_values = max(_VALUES_IN_PASSES, 2 * num_rows * shape.length)
        batch = made_up_batch(self._config, shape, num_rows, vocab_size)
        for _ in range(2):
            prepared = algorithm.prepare(batch)
            algorithm.training_step(prepared)
        return _COPIES_OF_A_COLUMN * _bytes_per_row(prepared) * (shape.num_rows - num_rows)

    def _sample(self, algorithm: Algorithm[Any]) -> Iterator[str]:
        yield from ()

    def _notes(self, algorithm: Algorithm[Any]) -> Iterator[str]:
        shape, budget = self._shape, algorithm.memory_budget
        yield (
            f"Simulated, with {shape.num_rows:,} sequences of {shape.prompt_length:,} prompt "
            f"tokens and {shape.completion_length:,} completion tokens a step."
        )
        yield f"A pass takes up to {max(algorithm.max_tokens_per_microbatch, shape.length):,} tokens."
        if budget.offloads_reference:
            yield "The reference waits on the host between its passes."
        if self._model.processor is not None:
            yield "The activations of images are not counted."


def _job(config: Config, gpus: int) -> Job:
    wanted = config.train.distributed
    if wanted == "deepspeed":
        raise InputError(
            "plan cannot simulate DeepSpeed. ZeRO-3 divides the memory much as FSDP does: plan "
            "with train.distributed=fsdp train.zero_stage=null train.deepspeed_config=null."
        )
    if gpus <= 1 and wanted != "auto":
        raise InputError(f"train.distributed is {wanted}, so give plan 2 or more --gpus.")
    strategy: Any = "single" if gpus <= 1 else "ddp" if wanted == "auto" else wanted
    return Job(simulated_ranks(gpus), strategy)


def _reward_models(config: Config) -> list[ModelSource]:
    """Open the models that the scorers name. Other rewards are not built, as they may do anything."""

    def is_local(entry: Any) -> bool:
        options = (entry.model_extra or {}) if entry else {}
        options = options["judge"] if isinstance(options.get("judge"), dict) else options
        return ("model" in options or "judge" in options) and not options.get("url")

    with noting_opened_models() as opened:
        if config.is_online and (entries := list(filter(is_local, config.rewards))):
            WeightedRewards(entries, 1).close()
        if config.step_scorer and is_local(config.step_scorer):
            with closing(config.step_scorer.build()):
                pass
    return opened


def _placeholders(model: nn.Module) -> dict[str, Tensor]:
    """Stand in for the checkpoint of a model that is on the meta device."""
    made: dict[Tensor, Tensor] = {}
    for tensor in (tensors := model.state_dict(keep_vars=True)).values():
        is_large = tensor.numel() >= _SMALLEST_PLACEHOLDER
        made[tensor] = (
            placeholder(tensor.shape, tensor.stride(), tensor.dtype)
            if is_large
            else torch.ones_like(tensor, device="cpu", requires_grad=False)
        )
    return {name: made[tensor] for name, tensor in tensors.items()}


def _bytes_per_row(batch: Batch) -> int:
    return sum(column.nbytes for column in batch.values()) // batch.num_rows
