"""The rollout that gives each step of reasoning a reward."""

from collections.abc import Sequence
from dataclasses import replace

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure
from thinkrl.rewards.steps.base import Solution, StepScorer
from thinkrl.rollouts.base import Groups, Rollout, Seeds
from thinkrl.rollouts.steps import Span, split_steps
from thinkrl.sampling.queues import keeping_cache
from thinkrl.sampling.sampler import Sampler, SamplingParams
from thinkrl.utils.errors import InputError


class StepScoredRollout(Rollout):
    """Cuts another rollout's completions into steps, and gives each step its score."""

    def __init__(self, inner: Rollout, scorer: StepScorer, separator: str) -> None:
        super().__init__(inner.renderer)
        self._inner, self._scorer, self._separator = inner, scorer, separator

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """An episode that the scorer fails on has failed."""
        # The scorer may need the KV cache's memory.
        with keeping_cache(sampler):
            groups = self._inner(tasks, sampler, params, seeds)
        episodes = [episode for group in groups for episode in group]
        if any(len(episode.traces) != 1 for episode in episodes):
            raise InputError("step_scorer needs one trace an episode. Remove it or rollout.method.")
        spans = [split_steps(self.tokenizer, e.traces[0], self._separator) for e in episodes]
        solutions = [
            Solution(episode.task, tuple(span.text.strip() for span in own))
            for episode, own in zip(episodes, spans, strict=True)
        ]
        # An empty completion has no step to score.
        scores = iter(self._scorer.score([s for s in solutions if any(s.steps)]))
        scored = (
            _with_step_rewards(episode, own, next(scores) if any(solution.steps) else [0.0])
            for episode, own, solution in zip(episodes, spans, solutions, strict=True)
        )
        return [[next(scored) for _ in group] for group in groups]


def _with_step_rewards(
    episode: Episode, spans: Sequence[Span], scores: Sequence[float] | Failure
) -> Episode:
    (trace,) = episode.traces
    step_ids, rewards = [0] * len(trace.token_ids), [0.0] * len(trace.token_ids)
    for number, span in enumerate(spans, start=1):
        # Inserted tokens are not trained, so a reward on one would be lost.
        own = [position for position in range(span.start, span.stop) if trace.loss_mask[position]]
        for position in own:
            step_ids[position] = number
        if own and not isinstance(scores, Failure):
            rewards[own[-1]] = scores[number - 1]
    traces = (replace(trace, step_ids=tuple(step_ids), step_rewards=tuple(rewards)),)
    if isinstance(scores, Failure):
        return replace(episode, traces=traces, failures={"step_scorer": scores.reason})
    metrics = {"steps/mean": sum(scores) / len(scores), "steps/count": float(len(scores))}
    return replace(episode, traces=traces, notes={"step_rewards": list(scores)}, metrics=metrics)
