"""A rollout in which some episodes are the completions that the rows hold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from thinkrl.data.examples import DemonstrationRenderer
from thinkrl.data.records import Episode, Task, answered
from thinkrl.rollouts.base import Groups, Rollout, Seeds
from thinkrl.sampling.sampler import Sampler, SamplingParams
from thinkrl.utils.errors import blaming
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.tokenizer import decode


class WrittenRollout(Rollout):
    """Gives each episode its row's own completion with the chance `share`, and else samples it."""

    def __init__(self, inner: Rollout, examples: DemonstrationRenderer, share: float) -> None:
        super().__init__(inner.renderer)
        self._inner, self._examples, self._share = inner, examples, share

    def written(self, task: Task, max_new_tokens: int) -> Episode:
        """Return the episode of a task's own completion, cut off where a sampled one would be."""
        with blaming(f"{task.row.place}, under algorithm.on_policy"):
            trace = self._examples.written_for(task)
        if len(trace.token_ids) > (end := trace.loss_mask.index(True) + max_new_tokens):
            cut = {name: getattr(trace, name)[:end] for name in ("token_ids", "loss_mask")}
            trace = replace(trace, **cut, finish_reason="length")
        own = trace.completion_ids
        text = decode(self.tokenizer, own if trace.finish_reason == "length" else own[:-1])
        return replace(answered(task, text, trace), notes={"written": True})

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        sampled_seeds = [[seed for seed in own if not self._is_written(seed)] for own in seeds]
        asked = [index for index, own in enumerate(sampled_seeds) if own]
        groups: Groups = [[] for _ in tasks]
        if asked:
            own_tasks, own_seeds = [tasks[i] for i in asked], [sampled_seeds[i] for i in asked]
            sampled = self._inner(own_tasks, sampler, params, own_seeds)
            for index, group in zip(asked, sampled, strict=True):
                groups[index] += group
        for task, own, group in zip(tasks, seeds, groups, strict=True):
            if num_missing := len(own) - len(group):
                group.extend([self.written(task, params.max_new_tokens)] * num_missing)
        return groups

    def _is_written(self, seed: int) -> bool:
        return np.random.default_rng(derive_seed(seed, "written")).random() < self._share
