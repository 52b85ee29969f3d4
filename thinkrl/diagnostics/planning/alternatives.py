"""The nearest settings under which a run would fit."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec

from thinkrl.diagnostics.planning.result import Usage
from thinkrl.training.schema import Config

Overrides = tuple[str, ...]
Try = Callable[[Overrides], Usage | None]
"""Measures the config under overrides, and returns None if it does not fit or cannot run."""

_SHORTEST = 128


def find_alternatives(config: Config, gpus: int, attempt: Try) -> Iterator[Usage]:
    """Yield the mildest change that keeps the sequences' length, and the mildest that shortens it.

    A change that leaves the run's results alone needs no other beside it.
    """
    harmless = tuple(_harmless(config))
    if harmless and (found := attempt(harmless)):
        yield found
        return
    lighter = [(*harmless, *changes) for changes in _fewer_bytes_a_weight(config, gpus)]
    if found := next(filter(None, map(attempt, lighter)), None):
        yield found
    # Shorter sequences with today's weights; or, if nothing has fitted, with the lightest.
    for changes in (harmless, *([] if found else lighter[-1:])):
        if shorter := next(filter(None, (attempt((*changes, s)) for s in _shorter(config))), None):
            yield shorter
            return


def _harmless(config: Config) -> Iterator[str]:
    """Yield the changes of settings that concern only memory and speed."""
    if config.train.max_tokens_per_microbatch:
        yield "train.max_tokens_per_microbatch=null"
    if config.rollout.max_cache_gb:
        yield "rollout.max_cache_gb=null"
    is_prefix_tuned = config.peft is not None and config.peft.method == "prefix_tuning"
    if not config.train.activation_checkpointing and not is_prefix_tuned:
        yield "train.activation_checkpointing=true"


def _fewer_bytes_a_weight(config: Config, gpus: int) -> Iterator[Overrides]:
    is_sharded, method = config.train.strategy == "fsdp", config.peft and config.peft.method
    if gpus > 1 and not is_sharded:
        yield ("train.distributed=fsdp",)
    if method is None and config.optimizer.name in ("adamw", "adamw_8bit"):
        yield ("optimizer.name=adamw_8bit",)
        yield ("optimizer.name=adamw_8bit", "optimizer.weights=bfloat16")
    plain = () if config.optimizer.is_default else ("optimizer=null",)
    if method is None:
        yield (*plain, "peft.method=lora")
    if method in (None, "lora") and find_spec("bitsandbytes"):
        yield (*plain, "peft.method=qlora")


def _shorter(config: Config) -> Iterator[str]:
    key, length = "train.max_length", config.train.max_length
    if config.is_online:
        key, length = "rollout.max_new_tokens", config.rollout.max_new_tokens
    while (length := length // 2) >= _SHORTEST:
        yield f"{key}={length}"
