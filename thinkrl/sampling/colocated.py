"""Sampling on a vLLM server that ThinkRL starts on the trainer's own GPU."""

import re
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace
from thinkrl.integration.vllm.expert_reports import REPORT_EXPERTS, allows_reports
from thinkrl.integration.vllm.memory import server_share
from thinkrl.integration.vllm.process import ServerExitError, ServerProcess, check_startable
from thinkrl.integration.vllm_client import ServerInfo, VLLMClient, VLLMConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.peft.lora_factors import Factors
from thinkrl.peft.merging import identity
from thinkrl.sampling.colocated_flags import (
    device_variables,
    lora_flags,
    model_flags,
    starts_with_base,
)
from thinkrl.sampling.sampler import Request
from thinkrl.sampling.vllm import VLLMSampler
from thinkrl.utils.accelerator import Accelerator, accelerator_of
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import DoesNotFitError

_GIB = 2**30
_LACKS_LORA = "does not support LoRA"
_LACKS_EXPERT_REPORTS = re.compile(r"routed.expert|AuxOutput", re.IGNORECASE)


def check_colocation(config: VLLMConfig, model: ModelSource, num_ranks: int = 1) -> None:
    """Refuse what a colocated server cannot work with. Nothing is loaded or started."""
    check_sharing(model, num_ranks)
    check_startable(config)


def check_sharing(model: ModelSource, num_ranks: int) -> None:
    """Refuse a run that is not one process on one device."""
    if num_ranks > 1:
        raise InputError(
            f"rollout.vllm.colocate shares one GPU with one process, but there are {num_ranks}. "
            "Remove it, and run 'thinkrl serve' on GPUs of its own."
        )
    if model.settings.device_map is not None:
        raise InputError(
            "rollout.vllm.colocate shares one GPU, but model.device_map spreads the model over "
            "several devices. Remove one of them."
        )


def served_bytes(policy: CausalPolicy, source: ModelSource) -> int:
    """Return the size of the server's copy of the weights."""
    return int(policy.model.num_parameters() * source.compute_dtype.itemsize)


def find_share(card: Accelerator, weights: int, bytes_to_come: int) -> int:
    """Return the bytes that a server may take while it is awake, or refuse if they are too few."""
    card.release_cached_memory()
    total = card.total_memory()
    resident = total - card.free_memory() + bytes_to_come
    share = server_share(total, resident)
    if share <= weights:
        raise DoesNotFitError(
            f"rollout.vllm.colocate: {resident / _GIB:.1f} of the GPU's {total / _GIB:.1f} GiB "
            f"are in use between updates. That leaves vLLM {share / _GIB:.1f} GiB, and its "
            f"copy of the weights alone takes {weights / _GIB:.1f}. Train an adapter "
            "(peft.method=lora or qlora), or set rollout.sampler=local, which needs no copy."
        )
    return share


class ColocatedSampler(VLLMSampler):
    """A `VLLMSampler` with a server of its own, which lives for a `with` block.

    The server wakes when it is needed, and keeps its memory until `sleep`.

    Args:
        policy: The model whose weights are sent.
        source: What it was loaded from.
        config: How to start the server.
        max_length: The most tokens in a sequence, as far as that is known.
        bytes_to_come: Gives what the trainer will hold on the GPU, but has not allocated yet.
        whole: Gives the full tensor of a parameter that may be sharded or offloaded.
        logprobs: Gives the trainer's `[B, T]` log-probs of a batch.
        max_concurrent: The most completions that are asked for at a time.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        source: ModelSource,
        config: VLLMConfig,
        *,
        max_length: int = 0,
        bytes_to_come: Callable[[], int] | None = None,
        whole: Callable[[Tensor], Tensor] = identity,
        logprobs: Callable[[Batch], Tensor] | None = None,
        max_concurrent: int | None = None,
    ) -> None:
        super().__init__(
            policy,
            source.tokenizer,
            config,
            whole=whole,
            logprobs=logprobs,
            max_concurrent=max_concurrent,
        )
        self._source, self._bytes_to_come = source, bytes_to_come or (lambda: 0)
        self._max_length = max_length
        self._card = accelerator_of(policy.device)
        if self._card is not None and source.compute_dtype == torch.float32:
            self._why_merged = "vLLM's LoRA kernels do not compute in float32"
        self._reports_experts = policy.mixture.replay.is_on and allows_reports(config.args)
        self._process: ServerProcess | None = None
        self._waking = threading.Lock()
        self._bytes_to_wake = 0
        self._probe_fits = True

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, error_class: type[BaseException] | None, *_: object) -> None:
        self._stop(keep_log=error_class is not None and issubclass(error_class, Exception))

    def close(self) -> None:
        """End the server."""
        self._stop(keep_log=False)

    def sleep(self) -> None:
        """Have the server hand its memory back. Nothing may be sampling."""
        card = self._card
        if not self._client.is_asleep:
            before = card.free_memory() if card else 0
            self._client.sleep()
            self._bytes_to_wake = card.free_memory() - before if card else 0

    def restart_if_crowded(self) -> bool:
        """Start the server anew if it could not wake, and return whether it so lost its weights.

        vLLM cannot shrink its KV cache, and a reward's model loads only when it first scores.
        """
        card = self._card
        if card is None or not self._client.is_asleep or card.free_memory() >= self._bytes_to_wake:
            return False
        logger.warning(
            f"vLLM needs {self._bytes_to_wake / _GIB:.1f} GiB to wake, but only "
            f"{card.free_memory() / _GIB:.1f} GiB are free now. Restarting it with a smaller share."
        )
        self._stop(keep_log=False)
        self._start()
        return True

    def _start(self) -> None:
        """Wait until the server is asleep. It measures the GPU as it starts, so all else waits."""
        try:
            self._launch()
        except BaseException as error:
            can_retry = isinstance(error, ServerExitError) and self._do_without(str(error))
            self._stop(keep_log=isinstance(error, Exception) and not can_retry)
            if not can_retry:
                raise
            self._start()

    def _do_without(self, cause: str) -> bool:
        """Drop the optional flag that a server has refused, and return whether there was one."""
        if self._why_merged is None and _LACKS_LORA in cause:
            self._why_merged = "vLLM has no LoRA for this architecture"
        elif self._reports_experts and _LACKS_EXPERT_REPORTS.search(cause):
            self._reports_experts = False
            logger.warning("vLLM cannot report this model's experts, so they are not replayed.")
        else:
            return False
        return True

    def _launch(self) -> None:
        model, config = self._policy.model, self._config
        sharing = self._sharing_flags(self._card) if self._card else []
        self._process = process = ServerProcess()
        served, *flags = model_flags(self._source, model, process.scratch)
        flags += [REPORT_EXPERTS] if self._reports_experts else []
        # Of two values for one flag, vLLM takes the later.
        flags += [*sharing, *([] if self._why_merged else lora_flags(model)), *config.args]
        process.start(config.executable, served, flags, device_variables(self._policy.device))
        logger.info(f"Starting vLLM, which can take minutes. Its log is {process.log}.")
        self._client.close()
        self._client = VLLMClient(
            config.model_copy(update={"url": process.url, "bridge_port": 0}),
            max_concurrent=self._max_concurrent,
            process=process,
        )
        self._client.info().check_length(self._max_length, config)
        if starts_with_base(self._source, model):
            self._client.take_weights_as_base()
        self.sleep()

    def _sharing_flags(self, card: Accelerator) -> list[str]:
        total = card.total_memory()
        weights = served_bytes(self._policy, self._source)
        share = find_share(card, weights, self._bytes_to_come())
        logger.info(f"To sample, vLLM may take {share / _GIB:.1f} of {total / _GIB:.1f} GiB.")
        return ["--enable-sleep-mode", "--gpu-memory-utilization", f"{share / total:.4f}"]

    def _stop(self, *, keep_log: bool) -> None:
        process, self._process = self._process, None
        try:
            self._client.close()
        finally:
            if process is not None:
                process.close(keep_log=keep_log)

    def _wake(self, *, with_cache: bool) -> None:
        with self._waking:
            if self._client.is_asleep:
                self._release_cached_memory()
                self._client.wake_up(with_cache=with_cache)

    def _release_cached_memory(self) -> None:
        if self._card is not None:
            self._card.release_cached_memory()

    def _push(self, version: int, info: ServerInfo, adapter: Factors | None) -> None:
        # Merging and loading need room, so the KV cache wakes only after them.
        self._wake(with_cache=False)
        super()._push(version, info, adapter)

    def _sample(
        self, requests: Sequence[Request], stop_tokens: Collection[int], *, is_probe: bool
    ) -> list[Trace]:
        self._wake(with_cache=True)
        return super()._sample(requests, stop_tokens, is_probe=is_probe)

    def _score(self, probe: Batch) -> Tensor:
        """Beside the server if the pass fits there, as sleeping and waking take seconds."""
        try:
            if self._probe_fits:
                with suppress(torch.OutOfMemoryError):
                    return super()._score(probe)
                self._probe_fits = False
            self.sleep()
            return super()._score(probe)
        finally:
            # The server allocates its activations as it needs them.
            self._release_cached_memory()
