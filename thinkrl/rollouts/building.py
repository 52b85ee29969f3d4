"""From the `data` and `rollout` sections to rollouts. No weights are needed."""

from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from thinkrl.data.config import DataConfig
from thinkrl.data.processor import Processor
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Task
from thinkrl.registry import ROLLOUT_REGISTRY
from thinkrl.registry.base import find_subclass
from thinkrl.rollouts.base import Groups, Rollout, Seeds
from thinkrl.rollouts.config import RolloutConfig, RolloutMethodConfig
from thinkrl.sampling.sampler import Sampler, SamplingParams
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.imports import construct


def build_rollout(
    tokenizer: PreTrainedTokenizerBase,
    data: DataConfig,
    config: RolloutConfig,
    context_length: int | None,
    processor: Processor | None = None,
) -> Rollout:
    """Return the rollout that every command samples with. Its `renderer` makes its tasks."""
    environment, tools = config.environment, None
    if config.turn_taker:
        if data.chat is False:
            raise InputError(f"data.chat is false, but {config.turn_taker} needs chat. Remove it.")
        data = data.model_copy(update={"chat": True})
        tools = environment.read_tools() if environment else ()
    renderer = PromptRenderer(
        tokenizer, data, context_length, config.max_new_tokens, processor, tools
    )
    rollout: Rollout
    if config.method is not None:
        rollout = _CheckedRollout(renderer, config.method)
    elif config.agent is not None:
        rollout = ROLLOUT_REGISTRY["agent"](renderer, config.agent, config.max_turns)
    elif environment is not None:
        rollout = ROLLOUT_REGISTRY["multi_turn"](
            renderer, environment, config.max_turns, deterministic=config.deterministic
        )
    else:
        rollout = ROLLOUT_REGISTRY["single_turn"](renderer)
    if budget := config.thinking_budget:
        rollout = ROLLOUT_REGISTRY["thinking_budget"](rollout, budget, config.max_new_tokens)
    return rollout


class _CheckedRollout(Rollout):
    """Runs the class that `rollout.method` names, and refuses a result of the wrong shape."""

    def __init__(self, renderer: PromptRenderer, method: RolloutMethodConfig) -> None:
        super().__init__(renderer)
        self._subject = f"rollout.method '{method.import_path}'"
        with blaming(self._subject):
            found = find_subclass(ROLLOUT_REGISTRY, method.name, Rollout)
            self._inner: Rollout = construct(partial(found, renderer), method.model_extra or {})

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        groups = self._inner(tasks, sampler, params, seeds)
        if not (_is_list_of(groups, list) and all(_is_list_of(g, Episode) for g in groups)):
            raise InputError(f"{self._subject} must return lists of episodes, not {groups!r:.60}.")
        if (sizes := [*map(len, groups)]) != (wanted := [*map(len, seeds)]):
            raise InputError(
                f"{self._subject} returned groups of {sizes} episodes for {wanted} seeds. Return a "
                "group for each task, with an episode for each of its seeds."
            )
        return groups


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
