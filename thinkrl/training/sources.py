"""Where the trainer's batches come from."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode, Task
from thinkrl.data.splits import Splits
from thinkrl.environments.rollout import Rollout
from thinkrl.evaluation.summary import summarise_evaluation, summarise_rollouts
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.sampling.sampler import Sampler
from thinkrl.training.config import RolloutConfig
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.seeding import derive_seed

_NEARLY_ALL = 0.9
_STEPS_BEFORE_WARNING = 3


@dataclass(frozen=True)
class Observations:
    """What a source saw: its metrics, and any groups of episodes to log as samples."""

    metrics: dict[str, float]
    groups: Sequence[Sequence[Episode]] = ()


class BatchSource(Protocol):
    """Gives the trainer a batch for each step, and measures the policy on held-out data."""

    def next_batch(self, step: int) -> tuple[Batch, Observations]:
        """Return the batch of `step`, counted from 1."""

    def evaluate(self, step: int) -> Observations:
        """Measure the policy after `step` steps. Without held-out data there are no metrics."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class RolloutSource:
    """A `BatchSource` that samples answers from the policy and scores them."""

    def __init__(
        self,
        tasks: Splits[Task],
        rollout: Rollout,
        sampler: Sampler,
        rewards: WeightedRewards,
        config: RolloutConfig,
        seed: int,
    ) -> None:
        self._tasks = tasks
        self._rollout = rollout
        self._sampler = sampler
        self._rewards = rewards
        self._config = config
        self._seed = seed
        self._warn = WarnOnce()
        self._num_steps_cut_off = 0

    def next_batch(self, step: int) -> tuple[Batch, Observations]:
        """See `BatchSource.next_batch`."""
        config = self._config
        tasks = self._tasks.train.take(config.prompts_per_step)
        started = time.perf_counter()
        self._sampler.sync_weights(step - 1)
        groups = self._rollout(
            tasks,
            self._sampler,
            config.params(),
            group_size=config.samples_per_prompt,
            seed=derive_seed(self._seed, "rollout", step),
        )
        sampled = time.perf_counter()
        groups = self._rewards.score(groups)
        metrics = summarise_rollouts(groups) | {
            "data/dropped": self._tasks.train.num_dropped,
            "time/sample": sampled - started,
            "time/reward": time.perf_counter() - sampled,
        }
        self._watch_truncation(metrics)
        batch = Batch.from_groups(
            groups, temperature=config.temperature, max_new_tokens=config.max_new_tokens
        )
        return batch, Observations(metrics, groups)

    def evaluate(self, step: int) -> Observations:
        """Answer each held-out task once, greedily."""
        if not self._tasks.eval:
            return Observations({})
        self._sampler.sync_weights(step)
        params = self._config.params(temperature=0, top_p=1, top_k=0)
        groups = self._rollout(self._tasks.eval, self._sampler, params, group_size=1, seed=0)
        groups = self._rewards.score(groups)
        return Observations(summarise_evaluation([group[0] for group in groups]), groups)

    def state_dict(self) -> dict[str, Any]:
        """See `BatchSource.state_dict`."""
        return {"loader": self._tasks.train.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """See `BatchSource.load_state_dict`."""
        self._tasks.train.load_state_dict(state["loader"])

    def _watch_truncation(self, metrics: Mapping[str, float]) -> None:
        is_cut_off = metrics["rollout/truncated"] >= _NEARLY_ALL
        self._num_steps_cut_off = self._num_steps_cut_off + 1 if is_cut_off else 0
        if self._num_steps_cut_off >= _STEPS_BEFORE_WARNING:
            self._warn(
                "truncation",
                f"Nearly all answers are cut off at {self._config.max_new_tokens} tokens. Raise "
                "rollout.max_new_tokens, or set rollout.stop if the model never ends its turn.",
            )
