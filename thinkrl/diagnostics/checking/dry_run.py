"""One small step of the real run, with the model's self-tests before its update."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

from thinkrl.data.batch import Batch
from thinkrl.diagnostics.checking import completions, costs
from thinkrl.diagnostics.checking.data import DataAudit
from thinkrl.diagnostics.checking.model import SelfTests
from thinkrl.diagnostics.checking.result import Item, without_warnings
from thinkrl.diagnostics.checking.server import colocated_server, try_server
from thinkrl.diagnostics.checking.tokens import show_tokens
from thinkrl.models.loading.source import ModelSource
from thinkrl.sampling.in_process import default_max_concurrent
from thinkrl.training.building import build
from thinkrl.training.job import Job
from thinkrl.training.schema import Config
from thinkrl.utils.memory import explaining_memory

_TESTED_ROWS = 8
_OFFLINE_ROWS = 16


class DryRun:
    """Builds the run as `train` does, at a smaller size. `cleanup` gets what must be closed."""

    def __init__(
        self, config: Config, model: ModelSource, job: Job, audit: DataAudit, cleanup: ExitStack
    ) -> None:
        self._config, self._model, self._audit = config, model, audit
        self._memory = costs.PeakMemory(model.device)
        self._small = _scaled_down(config, model, job.ranks.count)
        self._algorithm, self._source = build(self._small, model, job, cleanup)

    def items(self) -> Iterator[Item]:
        """Take the step, and yield what is found on the way."""
        yield costs.check_output(self._config, self._algorithm)
        with explaining_memory("sampling or scoring"):
            yield from self._online() if self._config.is_online else self._offline()
        yield self._memory.item()

    def _online(self) -> Iterator[Item]:
        config, rollout = self._config, self._config.rollout
        with without_warnings():
            batch, metrics, groups = completions.sample(self._source, self._small)
        sampled = Batch.from_groups(groups[:_TESTED_ROWS], **rollout.batch_columns())
        rows = _first_rows(sampled)
        # A finished completion shows its stop token.
        finished = rows.select([int(rows["truncated"].int().argmin())])
        yield show_tokens(finished, self._model.tokenizer)
        yield from completions.check_completions(groups, config, self._audit.without_reference)
        tests = SelfTests(self._algorithm, rows, self._model.compute_dtype)
        yield from self._run(tests, batch)
        num_sampled = metrics["rollout/groups"] * rollout.samples_per_prompt
        sampling, num_prompts = metrics["time/sample"], self._small.rollout.prompts_per_step
        if rollout.vllm.colocate:
            yield colocated_server(metrics)
        elif rollout.sampler == "vllm":
            tasks = [episode.task for group in groups[:num_prompts] for episode in group]
            longest = self._audit.longest
            item, seconds_each = try_server(rollout, self._model, self._algorithm, tasks, longest)
            yield item
            if seconds_each is not None and not rollout.turn_taker:
                sampling = seconds_each * num_sampled
        item, updating = tests.update(batch, is_online=True)
        yield item
        gathering = sampling + metrics["time/reward"]
        step = (gathering + updating) * rollout.prompts_per_step / num_prompts
        yield costs.estimate_time(config, step, gathering / num_sampled * self._audit.num_held_out)

    def _offline(self) -> Iterator[Item]:
        config, size = self._config, self._small.train.batch_size
        batch, _ = self._source.next_batch(1)
        example = batch.select((batch["group_ids"] == 0).nonzero()[:, 0])
        yield show_tokens(example, self._model.tokenizer)
        tests = SelfTests(self._algorithm, _first_rows(batch), self._model.compute_dtype)
        yield from self._run(tests, batch)
        item, updating = tests.update(batch, is_online=False)
        yield item
        started = time.perf_counter()
        self._algorithm.evaluate(batch)
        evaluation = (time.perf_counter() - started) / size * self._audit.num_held_out
        yield costs.estimate_time(config, updating * config.train.batch_size / size, evaluation)

    def _run(self, tests: SelfTests, batch: Batch) -> Iterator[Item]:
        yield tests.sampler()
        with self._memory.ignoring():
            compared = tests.fast_path()
        yield compared
        yield tests.kl()
        if self._config.teacher is not None:
            yield tests.teacher(batch)


def _first_rows(batch: Batch) -> Batch:
    return batch.select(range(min(_TESTED_ROWS, batch.num_rows)))


def _scaled_down(config: Config, model: ModelSource, num_ranks: int) -> Config:
    """Shrink a step to what fills the devices once, beyond which its time grows in proportion."""
    rollout, train = config.rollout, config.train
    if not config.is_online:
        size = min(train.batch_size, _OFFLINE_ROWS * num_ranks)
        return config.model_copy(update={"train": train.model_copy(update={"batch_size": size})})
    at_a_time = rollout.max_concurrent or default_max_concurrent(model.device)
    num_prompts = max(1, at_a_time // rollout.samples_per_prompt) * num_ranks
    changes = {"prompts_per_step": min(rollout.prompts_per_step, num_prompts)}
    # So that failures are counted, where a run would stop, and what the audit found is said once.
    lenient = {"max_reward_failure_rate": 1.0, "ignore_diagnoses": ("unscored_rows",)}
    # A server would need the policy's weights, and another run may be using it.
    local = {} if rollout.vllm.colocate else {"sampler": "local", "max_staleness": 0}
    sections = {
        "rollout": rollout.model_copy(update={**changes, **local}),
        "train": train.model_copy(update=lenient),
    }
    return config.model_copy(update=sections)
