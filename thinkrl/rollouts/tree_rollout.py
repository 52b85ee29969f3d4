"""Sampling a group as a tree, so that its completions share their first steps."""

from collections.abc import Sequence
from dataclasses import replace

from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Task, Trace, answered
from thinkrl.rollouts.base import Groups, Rollout, Seeds, completion_text
from thinkrl.rollouts.tree import Node
from thinkrl.sampling.sampler import Request, Sampler, SamplingParams
from thinkrl.utils.seeding import derive_seed


class TreeRollout(Rollout):
    """Samples a prompt's completions as the leaves of one tree (as in arXiv 2506.11902).

    The seeds of a node are divided among `width` next steps. A step with one seed is continued to
    the end, so a group has as many episodes as seeds, unless a shared step finishes early.
    """

    def __init__(self, renderer: PromptRenderer, separator: str, width: int) -> None:
        super().__init__(renderer)
        self._separator, self._width = separator, width

    def __call__(
        self, tasks: Sequence[Task], sampler: Sampler, params: SamplingParams, seeds: Seeds
    ) -> Groups:
        """Each level of all the trees is sampled together."""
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
                text = completion_text(self.tokenizer, trace, params)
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
            episodes.append(answered(task, completion_text(self.tokenizer, trace, params), trace))
        return episodes
