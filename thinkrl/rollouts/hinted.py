"""The rollout of a second try, in which the model gets a hint."""

from collections.abc import Sequence
from dataclasses import replace

from thinkrl.data.columns import fill_template
from thinkrl.data.records import Episode, Task, Trace
from thinkrl.rollouts.base import Groups, Rollout, Seeds
from thinkrl.sampling.sampler import Sampler, SamplingParams
from thinkrl.utils.errors import blaming
from thinkrl.utils.sequences import common_prefix_length


class HintedRollout(Rollout):
    """Runs another rollout on prompts with a hint, which its episodes omit (arXiv 2203.14465).

    The hint is added to the prompt, with each `{column}` filled in.
    """

    def __init__(self, inner: Rollout, hint: str) -> None:
        super().__init__(inner.renderer)
        self._inner, self._hint = inner, hint

    def hinted(self, task: Task) -> Task:
        """Return the task with its hint, or raise an `InputError` that names the row."""
        with blaming(f"{task.row.place}, with its hint"):
            hint = fill_template(self._hint, task.row.columns, "algorithm.hint")
            return self.renderer.with_addition(task, hint)

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        groups = self._inner([self.hinted(task) for task in tasks], sampler, params, seeds)
        return [
            [_as_if_unhinted(e, task) for e in g] for task, g in zip(tasks, groups, strict=True)
        ]


def _as_if_unhinted(episode: Episode, task: Task) -> Episode:
    """Put the task's own prompt in the place of the hinted one, in every trace."""
    hinted = episode.task.prompt_ids
    # A later trace may end its first prompt otherwise, but the hint comes before that.
    num_same = common_prefix_length(hinted[::-1], task.prompt_ids[::-1])

    def unhinted(trace: Trace) -> Trace:
        num_kept = 0 if trace.token_ids[: len(hinted)] == hinted else num_same
        prompt, start = task.prompt_ids[: len(task.prompt_ids) - num_kept], len(hinted) - num_kept
        if trace.token_ids[:start] != hinted[:start]:
            # The template has rewritten the hinted turn, so it cannot be found to be replaced.
            return replace(trace, loss_mask=(False,) * len(trace.token_ids), sampler_logprobs=None)
        return replace(
            trace,
            token_ids=prompt + trace.token_ids[start:],
            loss_mask=(False,) * len(prompt) + trace.loss_mask[start:],
            sampler_logprobs=None,
            routed_experts=None,
            commit_steps=trace.commit_steps and (0,) * len(prompt) + trace.commit_steps[start:],
        )

    messages, traces = (*task.messages, *episode.turns), tuple(map(unhinted, episode.traces))
    return replace(episode, task=task, messages=messages, traces=traces, notes={"hinted": True})
