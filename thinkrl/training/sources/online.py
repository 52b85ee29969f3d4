"""Batches of answers that the policy samples and the rewards score."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from thinkrl.algorithms.base import Algorithm
from thinkrl.config.train import TrainConfig
from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode, Task
from thinkrl.data.splits import Splits
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.base import Groups, Rollout, episode_seeds
from thinkrl.rollouts.building import Rollouts
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.rollouts.metrics import summarise_evaluation, summarise_rollouts
from thinkrl.rollouts.runner import Order, Pending, Runner
from thinkrl.rollouts.stored_episodes import restore_groups, store_groups
from thinkrl.training.sources.base import StepLog, take_on_all_ranks
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.timing import Stopwatch


class _Round(NamedTuple):
    """A step's prompts, on their way to being answered."""

    loader_state: dict[str, int]
    tasks: Sequence[Task]
    fingerprint: int
    finish: Pending

    def state_dict(self) -> dict[str, Any]:
        def groups() -> list[Any] | None:
            finished = self.finish.peek()
            return None if finished is None else store_groups(finished, self.tasks)

        return {"loader": self.loader_state, "fingerprint": self.fingerprint, "groups": groups}


class RolloutSource:
    """A `BatchSource` that samples answers from the policy and scores them.

    The weights after N steps are version N. Under `max_staleness`, the rollouts of that many later
    steps are started before a step's update, and so are sampled while it runs.

    Args:
        tasks: The prompts.
        rollouts: The ways to play them.
        runner: Where they are played.
        rewards: Scores the episodes.
        algorithm: Says which scored groups to replace: with new prompts, or with a second try.
        config: The `rollout` section.
        train: The `train` section.
    """

    def __init__(
        self,
        tasks: Splits[Task],
        rollouts: Rollouts,
        runner: Runner,
        rewards: WeightedRewards,
        algorithm: Algorithm[Any],
        config: RolloutConfig,
        train: TrainConfig,
    ) -> None:
        self._tasks = tasks
        self._runner = runner
        self._rewards = rewards
        self._rollouts = rollouts
        self._algorithm = algorithm
        self._config = config
        self._train = train
        self._ahead: deque[_Round] = deque()
        self._restored: list[Mapping[str, Any]] = []
        self._warn = WarnOnce()

    def next_batch(self, step: int) -> tuple[Batch, StepLog]:
        """See `BatchSource.next_batch`. The metrics cover every group, kept or not."""
        config, wanted, clock = self._config, self._config.prompts_per_step, Stopwatch()
        groups: Groups = []
        kept: Groups = []
        for refill in range(config.max_refills + 1):
            with clock("time/sample"):
                new = self._start(step, refill).finish(step - 1) if refill else self._next(step)
            with clock("time/reward"):
                new = self._rewards.score(new)
            groups += new
            kept += filter(self._algorithm.keeps, new)
            if len(kept) >= wanted:
                break
        else:
            self._give_up(len(kept), len(groups))
        kept, metrics = kept[:wanted], summarise_rollouts(groups)
        if self._rollouts.second_try is not None:
            with clock("time/sample"):
                again = self._try_again(self._rollouts.second_try, kept, step)
            kept = [again.get(index, group) for index, group in enumerate(kept)]
            groups += again.values()
            metrics["rollout/second_tries"] = len(again) / len(kept)
        metrics |= clock.seconds | self._runner.sync(step - 1)
        metrics |= {"rollout/groups": len(groups), "data/dropped": self._tasks.train.num_dropped}
        if config.max_staleness:
            versions = (t.policy_version or 0 for group in groups for e in group for t in e.traces)
            metrics["rollout/staleness"] = step - 1 - min(versions)
        batch = Batch.from_groups(
            kept, temperature=config.temperature, max_new_tokens=config.max_new_tokens
        )
        return batch, StepLog(metrics, groups)

    def evaluate(self, step: int) -> StepLog:
        """Answer each held-out task once, greedily."""
        tasks = self._tasks.eval
        if not tasks:
            return StepLog({})
        # Otherwise timing would decide which weights write the rest of a rollout under way.
        self._runner.settle()
        self._runner.sync(step)
        params = self._config.params(temperature=0, top_p=1, top_k=0)
        finish = self._runner.start(
            Order(self._rollouts.evaluate, tasks, params, episode_seeds(0, len(tasks), 1))
        )
        groups = self._rewards.score(finish(step))
        return StepLog(summarise_evaluation([group[0] for group in groups]), groups)

    @property
    def splits(self) -> Splits[Task]:
        return self._tasks

    def settle(self) -> None:
        self._runner.settle()

    def state_dict(self) -> dict[str, Any]:
        """Return the position, the rewards' state, and the steps that are sampled ahead."""
        ahead = [*(started.state_dict() for started in self._ahead), *self._restored]
        return {
            "loader": self._tasks.train.state_dict(),
            "rewards": self._rewards.state_dict(),
            "ahead": {str(index): state for index, state in enumerate(ahead)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tasks.train.load_state_dict(state["loader"])
        self._rewards.load_state_dict(state["rewards"])
        self._restored = list(state["ahead"].values())

    def _next(self, step: int) -> Groups:
        """Return the episodes of `step`, and start those of the steps that may run ahead."""
        if not self._ahead:
            self._runner.sync(step - 1)
            self._ahead.append(self._start(step))
        groups = self._ahead.popleft().finish(step - 1)
        self._runner.sync(step - 1)
        while len(self._ahead) < min(self._config.max_staleness, self._train.steps - step):
            self._ahead.append(self._start(step + 1 + len(self._ahead)))
        return groups

    def _start(self, step: int, refill: int = 0) -> _Round:
        config, loader = self._config, self._tasks.train
        position = latest = loader.state_dict()
        saved = self._restored.pop(0) if self._restored and not refill else {}
        if saved:
            position = saved["loader"]
            loader.load_state_dict(position)
        tasks = take_on_all_ranks(loader, config.prompts_per_step, self._algorithm.engine.ranks)
        if saved:
            loader.load_state_dict(latest)
        seed = derive_seed(self._train.seed, "rollout", step, refill)
        seeds = episode_seeds(seed, len(tasks), config.samples_per_prompt)
        # Stored answers are not used if the prompts, or the way to sample them, have changed since.
        way = config.model_dump(mode="json", exclude={"vllm", "max_concurrent"}, fallback=_kind)
        fingerprint = derive_seed(seed, json.dumps([way, [task.prompt_ids for task in tasks]]))
        if saved.get("fingerprint") == fingerprint and isinstance(saved["groups"], list):
            groups = restore_groups(saved["groups"], tasks)
            return _Round(position, tasks, fingerprint, Pending(lambda _: groups, lambda: groups))
        order = Order(self._rollouts.train, tasks, config.params(), seeds)
        return _Round(position, tasks, fingerprint, self._runner.start(order))

    def _try_again(self, rollout: Rollout, groups: Groups, step: int) -> dict[int, list[Episode]]:
        chosen = [i for i, group in enumerate(groups) if self._algorithm.wants_second_try(group)]
        if not chosen:
            return {}
        seed = derive_seed(self._train.seed, "second try", step)
        seeds = episode_seeds(seed, len(chosen), self._config.samples_per_prompt)
        order = Order(rollout, [groups[i][0].task for i in chosen], self._config.params(), seeds)
        again = self._rewards.score(self._runner.start(order)(step - 1))
        return dict(zip(chosen, again, strict=True))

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


def _kind(value: object) -> str:
    """Stand for an option that is an object. Its `repr` might differ between the ranks."""
    return type(value).__name__
