"""Batches of completions that the policy samples and the rewards score."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from thinkrl.algorithms.base import Algorithm
from thinkrl.config.train import TrainConfig
from thinkrl.data.batch import Batch
from thinkrl.data.blocks import count_by_row
from thinkrl.data.records import Episode, Task
from thinkrl.data.splits import Splits
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.base import Groups, Rollout, episode_seeds
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.rollouts.metrics import summarise_evaluation, summarise_rollouts, summarise_teacher_kl
from thinkrl.rollouts.runner import RolloutRequest, Runner
from thinkrl.rollouts.stored_episodes import restore_groups, store_groups
from thinkrl.rollouts.teacher_hints import TeacherHints
from thinkrl.sampling.sampler import SamplingParams
from thinkrl.training.sources.base import BatchSource, StepLog
from thinkrl.training.sources.curriculum import MAX_SKIPS_PER_PROMPT, Curriculum
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.timing import Stopwatch


class Rollouts(NamedTuple):
    """The rollouts of a run: to train on, to evaluate, and for any second tries.

    `teacher_hints` makes the teacher's prompts, if it has its own.
    """

    train: Rollout
    evaluate: Rollout
    hinted: Rollout | None = None
    teacher_hints: TeacherHints | None = None


class _Round(NamedTuple):
    """A step's prompts, with their episodes if those were started ahead or restored.

    `skipped` has the places, among the rows that were drawn, of those that were passed over.
    """

    loader_state: dict[str, Any]
    skipped: list[int]
    request: RolloutRequest
    fingerprint: int
    started: Future[Groups] | None

    def state_dict(self) -> dict[str, Any]:
        def groups() -> list[Any] | None:
            future = self.started
            if future is None or not future.done() or future.exception() is not None:
                return None
            return store_groups(future.result(), self.request.tasks)

        state = {"loader": self.loader_state, "fingerprint": self.fingerprint, "groups": groups}
        return state | ({"skipped": self.skipped} if self.skipped else {})


class RolloutSource(BatchSource):
    """Samples completions from the policy and scores them.

    The weights after N steps are version N. Under `max_staleness`, the rollouts of that many later
    steps are started before a step's update, and so are sampled while it runs.

    Args:
        tasks: The prompts.
        rollouts: How their episodes are sampled.
        runner: Where the rollouts run.
        rewards: Scores the episodes.
        config: The `rollout` section.
        train: The `train` section.
        algorithm: Says which groups to keep or to try again, and measures a run without rewards.
        curriculum: What passes over solved prompts, if anything does.
    """

    def __init__(
        self,
        tasks: Splits[Task],
        rollouts: Rollouts,
        runner: Runner,
        rewards: WeightedRewards,
        config: RolloutConfig,
        train: TrainConfig,
        algorithm: Algorithm[Any],
        curriculum: Curriculum | None = None,
    ) -> None:
        super().__init__(tasks, algorithm.engine.ranks)
        self._rollouts, self._runner, self._rewards = rollouts, runner, rewards
        self._config, self._train = config, train
        self._algorithm, self._curriculum = algorithm, curriculum
        self._ahead: deque[_Round] = deque()
        self._restored: list[Mapping[str, Any]] = []
        self._warn = WarnOnce()

    def next_batch(self, step: int) -> tuple[Batch, StepLog]:
        """The metrics cover every group, kept or not."""
        config, wanted, clock = self._config, self._config.prompts_per_step, Stopwatch()
        groups: Groups = []
        kept: Groups = []
        for refill in range(config.max_refills + 1):
            with clock("time/sample"):
                is_ahead = self._ahead and not refill
                current = self._ahead.popleft() if is_ahead else self._new_round(step, refill)
                new = self._runner.run(current.request, step - 1, current.started)
                self._start_later_steps(step)
            with clock("time/reward"):
                new = self._rewards.score(new)
            groups += new
            kept += filter(self._algorithm.keeps, new)
            if len(kept) >= wanted:
                break
        else:
            self._give_up(len(kept), len(groups))
        kept, metrics = kept[:wanted], summarise_rollouts(groups)
        if self._curriculum is not None:
            self._curriculum.add(groups)
            metrics["data/solved"] = self._curriculum.num_solved
        if self._rollouts.hinted is not None:
            with clock("time/sample"):
                again = self._try_again(self._rollouts.hinted, kept, step)
            kept = [again.get(index, group) for index, group in enumerate(kept)]
            groups += again.values()
            metrics["rollout/second_tries"] = len(again) / len(kept)
        metrics |= clock.seconds | self._runner.sync_metrics | self.epochs()
        metrics |= {"rollout/groups": len(groups), "data/dropped": self.splits.train.num_dropped}
        if config.max_staleness:
            versions = (t.policy_version or 0 for group in groups for e in group for t in e.traces)
            metrics["rollout/staleness"] = step - 1 - min(versions)
        batch = self._collate(kept)
        if "has_teacher" in batch:
            metrics["rollout/has_teacher"] = float(batch["has_teacher"].double().mean())
        return batch, StepLog(metrics, groups)

    def evaluate(self, step: int) -> StepLog:
        """Run each held-out task greedily for its reward, and as in training for any divergence."""
        if not self.splits.eval:
            return StepLog({})
        # Otherwise timing would decide which weights write the rest of a rollout under way.
        self._runner.settle()
        if not self._rewards.weights:
            return self._evaluate_samples(step)
        greedy = self._config.params(temperature=0, min_p=0, top_p=1, top_k=0)
        groups = self._held_out(greedy, step)
        metrics = summarise_evaluation([group[0] for group in groups])
        hints = self._rollouts.teacher_hints
        if self._algorithm.config.needs_teacher and not (hints and hints.needs_groups):
            metrics = self._evaluate_samples(step).metrics | metrics
        return StepLog(metrics, groups)

    def epochs(self) -> dict[str, float]:
        """Rows that are being sampled ahead do not count yet."""
        ahead = [*(own.loader_state for own in self._ahead), *(s["loader"] for s in self._restored)]
        return self.splits.train.epochs_at(ahead[0]) if ahead else super().epochs()

    def settle(self) -> None:
        self._runner.settle()

    def state_dict(self) -> dict[str, Any]:
        """Return the position, the rewards' state, and the steps that are sampled ahead."""
        ahead = [*(started.state_dict() for started in self._ahead), *self._restored]
        return super().state_dict() | {
            "rewards": self._rewards.state_dict(),
            "ahead": {str(index): state for index, state in enumerate(ahead)},
            **({"curriculum": self._curriculum.state_dict()} if self._curriculum else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._rewards.load_state_dict(state["rewards"])
        self._restored = list(state["ahead"].values())
        if self._curriculum is not None:
            self._curriculum.load_state_dict(state.get("curriculum", ()))

    def _collate(self, groups: Groups) -> Batch:
        is_truncated = self._algorithm.config.scores_as_sampled
        columns = self._config.batch_columns(with_truncation=is_truncated)
        weights = {f"weights/{label}": weight for label, weight in self._rewards.weights.items()}
        batch, hints = Batch.from_groups(groups, **columns, **weights), self._rollouts.teacher_hints
        return batch if hints is None else hints.added_to(batch, groups)

    def _held_out(self, params: SamplingParams, step: int) -> Groups:
        tasks = self.splits.eval
        seeds = episode_seeds(0, len(tasks), 1)
        request = RolloutRequest(self._rollouts.evaluate, tasks, params, seeds)
        return self._rewards.score(self._runner.run(request, step))

    def _evaluate_samples(self, step: int) -> StepLog:
        """Greedy text would flatter a student that repeats itself, as any teacher predicts that."""
        groups = self._held_out(self._config.params(), step)
        episodes, batch = [group[0] for group in groups], self._collate(groups)
        metrics = summarise_evaluation(episodes)
        if not self._algorithm.config.needs_teacher:
            measured = self._algorithm.evaluate(batch)
            return StepLog(metrics | {f"eval/{name}": v for name, v in measured.items()}, groups)
        if "has_teacher" in batch:
            batch = batch.select(batch["has_teacher"].nonzero()[:, 0])
        by_row = [self._algorithm.teacher_kl_by_row(batch), count_by_row(batch, "loss_mask")]
        totals = torch.zeros(len(episodes), 2, dtype=torch.float64)
        totals.index_add_(0, batch["episode_ids"], torch.stack(by_row, 1))
        kls = [kl / length if length else None for kl, length in totals.tolist()]
        pairs = zip(episodes, kls, strict=True)
        noted = [[replace(e, notes={**e.notes, "teacher_kl": kl})] for e, kl in pairs]
        return StepLog(metrics | summarise_teacher_kl([group[0] for group in noted]), noted)

    def _start_later_steps(self, step: int) -> None:
        while len(self._ahead) < min(self._config.max_staleness, self._train.steps - step):
            later = self._new_round(step + 1 + len(self._ahead))
            started = later.started or self._runner.start(later.request)
            self._ahead.append(later._replace(started=started))

    def _new_round(self, step: int, refill: int = 0) -> _Round:
        config, loader = self._config, self.splits.train
        position = latest = loader.state_dict()
        saved = self._restored.pop(0) if self._restored and not refill else {}
        if saved:
            position = saved["loader"]
            loader.load_state_dict(position)
        seed = derive_seed(self._train.seed, "rollout", step, refill)
        tasks, skipped = self._take_unsolved(seed, saved.get("skipped", ()) if saved else None)
        if saved:
            loader.load_state_dict(latest)
        # Stored episodes are not used if the prompts, or the way to sample them, have changed.
        free_keys = {"vllm", "max_concurrent", "max_cache_gb", "router_replay"}
        way = config.model_dump(mode="json", exclude=free_keys, fallback=_kind)
        fingerprint = derive_seed(seed, json.dumps([way, [task.prompt_ids for task in tasks]]))
        stored: Future[Groups] | None = None
        if saved.get("fingerprint") == fingerprint and isinstance(saved["groups"], list):
            stored = Future()
            stored.set_result(restore_groups(saved["groups"], tasks))
        request = self._request(self._rollouts.train, tasks, seed)
        return _Round(position, skipped, request, fingerprint, stored)

    def _take_unsolved(
        self, seed: int, as_before: Sequence[int] | None
    ) -> tuple[list[Task], list[int]]:
        """A restored round skips what it did at first, as the curriculum has moved on since."""
        tasks: list[Task] = []
        skipped: list[int] = []
        while missing := self._config.prompts_per_step - len(tasks):
            for place, task in enumerate(self._take(missing), len(tasks) + len(skipped)):
                if as_before is None and self._curriculum is not None:
                    may_skip = len(skipped) < MAX_SKIPS_PER_PROMPT * self._config.prompts_per_step
                    is_skipped = may_skip and self._curriculum.passes_over(task, seed, place)
                else:
                    is_skipped = place in (as_before or ())
                if is_skipped:
                    skipped.append(place)
                else:
                    tasks.append(task)
        return tasks, skipped

    def _try_again(self, rollout: Rollout, groups: Groups, step: int) -> dict[int, list[Episode]]:
        chosen = {
            i: group[0].task
            for i, group in enumerate(groups)
            if self._algorithm.wants_second_try(group)
        }
        if not chosen:
            return {}
        seed = derive_seed(self._train.seed, "second try", step)
        again = self._runner.run(self._request(rollout, [*chosen.values()], seed), step - 1)
        return dict(zip(chosen, self._rewards.score(again), strict=True))

    def _request(self, rollout: Rollout, tasks: Sequence[Task], seed: int) -> RolloutRequest:
        seeds = episode_seeds(seed, len(tasks), self._config.samples_per_prompt)
        return RolloutRequest(rollout, tasks, self._config.params(), seeds)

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
