"""Where the trainer's batches come from."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from thinkrl.algorithms.base import Algorithm
from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode, Example, Task
from thinkrl.data.splits import Splits
from thinkrl.environments.rollout import Rollout
from thinkrl.evaluation.summary import length_accuracy, summarise_evaluation, summarise_rollouts
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.sampling.sampler import Sampler
from thinkrl.training.config import RolloutConfig
from thinkrl.training.diagnosis import Diagnosis
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.seeding import derive_seed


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
    """A `BatchSource` that samples answers from the policy and scores them.

    Args:
        tasks: The prompts.
        rollout: Plays them out.
        sampler: Writes the answers.
        rewards: Scores them.
        keeps: Whether the algorithm wants a scored group. Others are replaced with new prompts.
        config: The `rollout` section.
        seed: The run's seed.
    """

    def __init__(
        self,
        tasks: Splits[Task],
        rollout: Rollout,
        sampler: Sampler,
        rewards: WeightedRewards,
        keeps: Callable[[Sequence[Episode]], bool],
        config: RolloutConfig,
        seed: int,
    ) -> None:
        self._tasks = tasks
        self._rollout = rollout
        self._sampler = sampler
        self._rewards = rewards
        self._keeps = keeps
        self._config = config
        self._seed = seed
        self._warn = WarnOnce()
        self._diagnosis = Diagnosis()

    def next_batch(self, step: int) -> tuple[Batch, Observations]:
        """See `BatchSource.next_batch`. The metrics cover every group, kept or not."""
        config, wanted = self._config, self._config.prompts_per_step
        self._sampler.sync_weights(step - 1)
        seconds = {"time/sample": 0.0, "time/reward": 0.0}
        groups: list[list[Episode]] = []
        kept: list[list[Episode]] = []
        for refill in range(config.max_refills + 1):
            new = self._sample(derive_seed(self._seed, "rollout", step, refill), seconds)
            groups += new
            kept += filter(self._keeps, new)
            if len(kept) >= wanted:
                break
        else:
            self._give_up(len(kept), len(groups))
        metrics = summarise_rollouts(groups) | seconds
        metrics |= {"rollout/groups": len(groups), "data/dropped": self._tasks.train.num_dropped}
        self._diagnosis.observe(metrics)
        batch = Batch.from_groups(
            kept[:wanted], temperature=config.temperature, max_new_tokens=config.max_new_tokens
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

    def _sample(self, seed: int, seconds: dict[str, float]) -> list[list[Episode]]:
        config = self._config
        tasks = self._tasks.train.take(config.prompts_per_step)
        started = time.perf_counter()
        groups = self._rollout(
            tasks, self._sampler, config.params(), group_size=config.samples_per_prompt, seed=seed
        )
        sampled = time.perf_counter()
        groups = self._rewards.score(groups)
        seconds["time/sample"] += sampled - started
        seconds["time/reward"] += time.perf_counter() - sampled
        return groups

    def _give_up(self, num_kept: int, num_sampled: int) -> None:
        message = (
            f"Dynamic sampling found rewards that differ in {num_kept} of {num_sampled} groups, "
            f"and a step wants {self._config.prompts_per_step}. The prompts are too hard or too "
            "easy for the model, or the reward never varies. Raise rollout.max_refills or "
            "rollout.samples_per_prompt, or set algorithm.dynamic_sampling=false."
        )
        if num_kept == 0:
            raise InputError(message)
        self._warn("refills", f"{message} Such steps train on the groups that they have.")


class ExampleSource:
    """A `BatchSource` for rows that hold their own answers.

    Args:
        examples: The rows.
        algorithm: Its loss, and the loss's parts, are what evaluation measures.
        batch_size: Rows per step.
    """

    def __init__(
        self, examples: Splits[Example], algorithm: Algorithm[Any], batch_size: int
    ) -> None:
        self._examples = examples
        self._algorithm = algorithm
        self._batch_size = batch_size

    def next_batch(self, step: int) -> tuple[Batch, Observations]:
        """See `BatchSource.next_batch`."""
        loader = self._examples.train
        batch = Batch.from_examples(loader.take(self._batch_size))
        return batch, Observations({"data/dropped": loader.num_dropped})

    def evaluate(self, step: int) -> Observations:
        """See `BatchSource.evaluate`."""
        if not self._examples.eval:
            return Observations({})
        metrics = self._algorithm.evaluate(Batch.from_examples(self._examples.eval))
        if self._algorithm.data_kind == "pairs":
            metrics["length_accuracy"] = length_accuracy(self._examples.eval)
        return Observations({f"eval/{name}": value for name, value in metrics.items()})

    def state_dict(self) -> dict[str, Any]:
        """See `BatchSource.state_dict`."""
        return {"loader": self._examples.train.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """See `BatchSource.load_state_dict`."""
        self._examples.train.load_state_dict(state["loader"])
