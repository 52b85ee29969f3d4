"""Running the largest step of a run on sizes, with the code that `train` runs."""

import gc
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinkrl.algorithms.base import Algorithm
from thinkrl.diagnostics.disk import run_folder_bytes
from thinkrl.diagnostics.planning.batches import StepShape, made_up_batch
from thinkrl.diagnostics.planning.ranks import simulated_ranks
from thinkrl.diagnostics.planning.result import Hardware, Usage
from thinkrl.diagnostics.planning.sampling import rehearse_sampling
from thinkrl.diagnostics.simulation.backend import simulate
from thinkrl.diagnostics.simulation.placeholders import HostOnSizes, SizesOnly, placeholder
from thinkrl.diagnostics.simulation.storages import NAME
from thinkrl.engine.base import Engine
from thinkrl.engine.ranks import Ranks
from thinkrl.models.compatibility import open_paired
from thinkrl.models.loading.devices import auto_device
from thinkrl.models.loading.pretrained_config import stand_in_weights
from thinkrl.models.loading.source import ModelSource, noting_opened_models
from thinkrl.models.policies.budget import Workload
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.peft.adapters import usable_length
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.sampling.colocated import check_sharing
from thinkrl.training.building import check_run, load_algorithm, place_reward_models
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.job import Job, Placement, layout_of
from thinkrl.training.schema import Config
from thinkrl.training.teaching import TeacherSource, open_teacher
from thinkrl.utils.errors import InputError
from thinkrl.utils.memory import DoesNotFitError, OutOfMemoryError

_PROCESSES_PER_NODE = 8
# The probes of a model compare real logits, of 60 tokens over a vocabulary of up to 270,000.
_VALUES_IN_PROBES = 2**24
_VALUES_IN_PASSES = 2**16
_SMALLEST_PLACEHOLDER = 2**14
# An id, a mask, a log-prob and about four letters of text.
_BYTES_PER_SAMPLED_TOKEN = 13


def rehearse(
    config: Config, hardware: Hardware, prompt_length: int | None, overrides: tuple[str, ...] = ()
) -> Usage:
    """Measure a config. See `simulate` for the process that may do so.

    Args:
        config: The run.
        hardware: Where it is to run.
        prompt_length: The tokens of a prompt, or None for a usual number.
        overrides: Those that made `config` of the user's. It is then given up once it cannot fit.
    """
    gc.collect()
    # In transformers' own threads, the weights would be converted for real.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    stand_in_weights.set(_placeholders)
    auto_device.set(NAME if hardware.gpus else "cpu")
    try:
        return _Rehearsal(config, hardware, prompt_length, overrides).run()
    except (DoesNotFitError, OutOfMemoryError, torch.OutOfMemoryError) as error:
        return Usage(overrides, fits=False, refusal=str(error))


class _Rehearsal:
    def __init__(
        self,
        config: Config,
        hardware: Hardware,
        prompt_length: int | None,
        overrides: tuple[str, ...],
    ) -> None:
        settings = config.model.model_copy(update={"device": "auto", "compile": False})
        self._config = config.model_copy(update={"model": settings})
        self._hardware, self._overrides = hardware, overrides
        if find_spec("bitsandbytes"):
            import_module("bitsandbytes")
        self._sizes = SizesOnly(_VALUES_IN_PROBES)
        card = simulate(hardware.memory, self._sizes)
        self._host, self._device = card.host, card.meter if hardware.gpus else card.host
        self._device.limit = hardware.available if overrides else math.inf
        self._job = _job(config, hardware.gpus)
        self._model = open_paired(settings, asked_by_run(config, self._job.strategy))
        self._shape = StepShape.of(config, usable_length(self._model, config.peft), prompt_length)

    def run(self) -> Usage:
        config, model, gpus = self._config, self._model, self._hardware.gpus
        check_run(config, model, self._job)
        placement = self._job.plan(config, model)
        rewards, opened = _reward_models(config, self._job.ranks)
        with ExitStack() as on_the_host, closing(rewards):
            on_the_host.enter_context(HostOnSizes(self._sizes, self._host))
            reserved = place_reward_models(rewards, opened, model, placement)
            algorithm = self._load(placement, Workload(self._shape.length, reserved))
            if gpus:
                # From here on the host's own tensors are small, and following them is slow.
                on_the_host.close()
            reward_models = torch.empty(reserved, dtype=torch.uint8, device=model.device)
            columns = self._update(algorithm)
            updating = self._device.peak + columns
            self._device.reset_peak()
            sampling = rehearse_sampling(config, model, algorithm, self._shape)
            peak = self._device.peak + sampling.server_awake if sampling.is_here else 0
            updating += sampling.server_asleep.gpu
            del reward_models
        saved = sum(algorithm.saved_bytes()) if config.train.save_every else 0
        # A checkpoint is written from a copy on the host, of which each process holds a share.
        own = max(self._host.peak, self._host.live + saved // self._job.ranks.count)
        own += self._episode_bytes(algorithm)
        return Usage(
            self._overrides,
            fits=max(peak, updating) <= self._hardware.available,
            sampling=peak,
            updating=updating,
            host=min(gpus, _PROCESSES_PER_NODE) * own + sampling.server_asleep.host,
            disk=run_folder_bytes(config, algorithm),
            notes=(*self._notes(algorithm), *sampling.notes),
        )

    def _load(self, placement: Placement, workload: Workload) -> Algorithm[Any]:
        if self._config.rollout.vllm.colocate:
            check_sharing(self._model, self._job.ranks.count)

        def after_the_probes(*arguments: Any) -> Engine:
            self._sizes.most_values = _VALUES_IN_PASSES
            return placement.make_engine(*arguments)

        probing = placement._replace(make_engine=after_the_probes)
        config, model, job = self._config, self._model, self._job
        algorithm = load_algorithm(
            config, model, job, probing, workload, _teacher(config, model, job)
        )
        if not self._hardware.gpus:
            # No operator has made the weights that are used as the checkpoint has them.
            for weight in algorithm.policy.parameters():
                self._host.count(storage := weight.untyped_storage(), storage.nbytes())
        return algorithm

    def _update(self, algorithm: Algorithm[Any]) -> int:
        """Make the largest update, and return the bytes of the rows that it could leave out."""
        config, shape, num_ranks = self._config, self._shape, algorithm.engine.data_parallel.size
        vocab_size = self._model.architecture.get_text_config().vocab_size
        # Gradients are there from the second pass on.
        in_a_pass = max(1, algorithm.max_tokens_per_microbatch // shape.completion_length)
        num_rows = min(shape.num_rows, 2 * in_a_pass * num_ranks)
        self._sizes.most_values = max(_VALUES_IN_PASSES, 2 * num_rows * shape.length)
        algorithm.num_updates = (
            config.algorithm.num_frozen_steps * config.algorithm.updates_per_step
        )
        # The optimiser's state is there from the second update on.
        short = shape._replace(prompt_length=2, completion_length=2)
        algorithm.training_step(made_up_batch(config, short, 2 * num_ranks, vocab_size))
        sampled = made_up_batch(config, shape, num_rows, vocab_size)
        algorithm.training_step(batch := algorithm.prepare(sampled))
        # The sampled columns stay on the host until their pass.
        added = sum(batch[name].nbytes for name in batch if name not in sampled)
        return added // num_rows * (shape.num_rows - num_rows)

    def _episode_bytes(self, algorithm: Algorithm[Any]) -> int:
        """Return what a step's episodes take in each process, with the copy that it is sent."""
        per_token, policy = _BYTES_PER_SAMPLED_TOKEN, algorithm.policy
        is_replayed = self._config.is_online and self._config.rollout.router_replay
        if is_replayed and isinstance(policy, TransformerPolicy):
            replay, text = policy.mixture.replay, self._model.architecture.get_text_config()
            choices = len(replay.layers) * (getattr(text, "num_experts_per_tok", None) or 1)
            per_token += choices * np.dtype(replay.dtype).itemsize
        copies = 2 if self._job.ranks.count > 1 else 1
        return copies * per_token * self._shape.num_rows * self._shape.length

    def _notes(self, algorithm: Algorithm[Any]) -> Iterator[str]:
        shape, budget = self._shape, algorithm.memory_budget
        yield (
            f"Simulated, with {shape.num_rows:,} sequences of {shape.prompt_length:,} prompt "
            f"tokens and {shape.completion_length:,} completion tokens a step."
        )
        tokens = max(algorithm.max_tokens_per_microbatch, shape.length)
        yield f"A pass takes up to {tokens:,} tokens."
        if budget.offloads_reference:
            yield "The reference waits on the host between its passes."
        if self._model.processor is not None:
            yield "The activations of images are not counted."


def _job(config: Config, gpus: int) -> Job:
    wanted = config.train.strategy
    if wanted == "deepspeed":
        raise InputError(
            "plan cannot simulate DeepSpeed. ZeRO-3 divides the memory much as FSDP does: plan "
            "with train.distributed=fsdp train.zero_stage=null train.deepspeed_config=null."
        )
    if gpus <= 1 and wanted != "auto":
        raise InputError(f"train.distributed is {wanted}, so give plan 2 or more --gpus.")
    layout_of(config).check(max(1, gpus))
    strategy: Any = "single" if gpus <= 1 else "ddp" if wanted == "auto" else wanted
    return Job(simulated_ranks(gpus), strategy)


class _SilentServer:
    """Stands in for a teacher's server, which takes none of the run's memory."""

    vocab_size = 2**31

    def prompt_logprobs(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        return [[0.0] * len(sequence) for sequence in sequences]


def _teacher(config: Config, model: ModelSource, job: Job) -> TeacherSource | None:
    if (section := config.teacher) is None:
        return None
    if section.server is not None:
        return TeacherSource(section, _SilentServer())
    beside = section.model_copy(update={"device": "auto", "compile": False})
    return open_teacher(config.model_copy(update={"teacher": beside}), model, job, ExitStack())


def _reward_models(config: Config, ranks: Ranks) -> tuple[WeightedRewards, list[ModelSource]]:
    """Return the rewards that open a model, and all that the scorers open. None is loaded yet."""
    with noting_opened_models() as opened:
        entries = [reward for reward in config.rewards if config.is_online and reward.model_extra]
        rewards = WeightedRewards(entries, ranks=ranks)
        if config.step_scorer is not None and config.step_scorer.model_extra:
            config.step_scorer.build().close()
    return rewards, opened


def _placeholders(model: nn.Module) -> dict[str, Tensor]:
    """Stand in for the checkpoint of a model that is on the meta device."""
    made: dict[Tensor, Tensor] = {}
    for tensor in (tensors := model.state_dict(keep_vars=True)).values():
        # The probe of a recurrent layer follows a NaN through its depthwise convolution.
        is_kernel = tensor.ndim == 3 and tensor.shape[1] == 1
        is_large = tensor.numel() >= _SMALLEST_PLACEHOLDER and not is_kernel
        made[tensor] = (
            placeholder(tensor.shape, tensor.stride(), tensor.dtype)
            if is_large
            else torch.ones_like(tensor, device="cpu", requires_grad=False)
        )
    return {name: made[tensor] for name, tensor in tensors.items()}
