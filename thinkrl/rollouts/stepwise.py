"""Rollouts for training on reasoning: with step rewards, as a tree, and with a hint."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from thinkrl.data.columns import fill_template
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Task, Trace, answered
from thinkrl.rewards.base import Failure
from thinkrl.rewards.steps.base import Solution, StepScorer
from thinkrl.rollouts.base import Groups, Rollout, Seeds, answer_text
from thinkrl.rollouts.steps import Span, split_steps
from thinkrl.rollouts.tree import Node
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.errors import blaming
from thinkrl.utils.seeding import derive_seed
from thinkrl.utils.sequences import common_prefix_length


class StepScoredRollout:
    """A `Rollout` that cuts another's answers into steps, and gives each step its score."""

    def __init__(
        self, inner: Rollout, scorer: StepScorer, tokenizer: PreTrainedTokenizerBase, separator: str
    ) -> None:
        self._inner, self._scorer = inner, scorer
        self._tokenizer, self._separator = tokenizer, separator

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """See `Rollout`. An episode that the scorer fails on has failed."""
        groups = self._inner(tasks, sampler, params, seeds)
        episodes = [episode for group in groups for episode in group]
        spans = [split_steps(self._tokenizer, e.traces[0], self._separator) for e in episodes]
        solutions = [
            Solution(episode.task, tuple(span.text.strip() for span in own))
            for episode, own in zip(episodes, spans, strict=True)
        ]
        # An empty answer has no step to score.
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


class TreeRollout:
    """A `Rollout` whose answers to a prompt are the leaves of one tree (as in arXiv 2506.11902).

    The seeds of a node are divided among `width` next steps. A step with one seed is continued to
    the end, so a group has as many answers as seeds, unless a shared step finishes early.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, separator: str, width: int) -> None:
        self._tokenizer, self._separator, self._width = tokenizer, separator, width

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """See `Rollout`. Each level of all the trees is sampled together."""
        roots = [Node(task.prompt_ids) for task in tasks]
        traces: dict[Node, Trace] = {}
        frontier = list(zip(roots, seeds, strict=True))
        while frontier:
            branches = [
                (node, own[i :: self._width])
                for node, own in frontier
                for i in range(min(self._width, len(own)))
            ]
            requests = [
                self._request(node, traces.get(node), own, params) for node, own in branches
            ]
            frontier = []
            for (parent, own), trace in zip(branches, sampler.sample(requests), strict=True):
                node = Node(tuple(trace.completion_ids), parent=parent)
                traces[node] = traces[parent].continued_by(trace) if parent in traces else trace
                text = answer_text(self._tokenizer, trace, params)
                if trace.finish_reason != "stop_string" or any(s in text for s in params.stop):
                    continue
                if len(node.written_ids) < params.max_new_tokens:
                    frontier.append((node, own))
                else:
                    traces[node] = replace(traces[node], finish_reason="length")
        return [self._leaves(t, root, traces, params) for t, root in zip(tasks, roots, strict=True)]

    def _request(
        self, node: Node, trace: Trace | None, seeds: Sequence[int], params: SamplingParams
    ) -> Request:
        stop = (*params.stop, self._separator) if len(seeds) > 1 else params.stop
        room = params.max_new_tokens - len(node.written_ids)
        params = params.model_copy(update={"max_new_tokens": room, "stop": stop})
        return Request((trace or node).token_ids, params, derive_seed(seeds[0], len(node.path)))

    def _leaves(
        self, task: Task, root: Node, traces: dict[Node, Trace], params: SamplingParams
    ) -> list[Episode]:
        numbers = {node: number for number, node in enumerate(root.walk())}
        episodes = []
        for leaf in (node for node in numbers if not node.children):
            step_ids = tuple(numbers[node] for node in (root, *leaf.path) for _ in node.token_ids)
            trace = replace(traces[leaf], step_ids=step_ids)
            episodes.append(answered(task, answer_text(self._tokenizer, trace, params), trace))
        return episodes


class HintedRollout:
    """A `Rollout` in which the model sees a hint that its episodes do not (arXiv 2203.14465).

    Args:
        inner: Plays the hinted tasks.
        renderer: The renderer of the tasks.
        hint: Added to the prompt, with each `{column}` filled in.
    """

    def __init__(self, inner: Rollout, renderer: PromptRenderer, hint: str) -> None:
        self._inner, self._renderer, self._hint = inner, renderer, hint

    def hinted(self, task: Task) -> Task:
        """Return the task with its hint, or raise an `InputError` that names the row."""
        with blaming(f"{task.row.place}, with its hint"):
            hint = fill_template(self._hint, task.row.columns, "algorithm.hint")
            return self._renderer.with_addition(task, hint)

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
            commit_steps=trace.commit_steps and (0,) * len(prompt) + trace.commit_steps[start:],
        )

    messages, traces = (*task.messages, *episode.turns), tuple(map(unhinted, episode.traces))
    return replace(episode, task=task, messages=messages, traces=traces, notes={"hinted": True})
