"""Growing one problem's tree within a budget of tokens: the operations of a search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row, Task, Trace
from thinkrl.data.splits import usable_rows
from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.problem import Problem
from thinkrl.rewards.base import Failure
from thinkrl.rewards.steps.base import Solution
from thinkrl.rollouts.steps import Span, split_steps
from thinkrl.rollouts.tree import Node, Status
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.utils.seeding import derive_seed


@dataclass(frozen=True)
class SearchContext:
    """What the problems of a search share.

    Attributes:
        problem: The rules.
        renderer: The renderer of the tasks, with the model's tokenizer.
        params: How to sample. `max_new_tokens` limits a whole solution.
        separator: What ends a step.
        seed: The seed of the whole search.
    """

    problem: Problem
    renderer: PromptRenderer
    params: SamplingParams
    separator: str = "\n\n"
    seed: int = 0

    def tasks(self, rows: Sequence[Row]) -> list[Task]:
        """Render and check the rows."""
        return [task for _, task in usable_rows(rows, self.renderer, self.problem.check)]

    def explorer(self, task: Task, index: int, budget: int | None = None) -> "Explorer":
        """Start the tree of the problem at `index`, whose samples depend on no other problem."""
        return Explorer(task, self, derive_seed(self.seed, "reason", index), budget)


class Explorer:
    """One problem's tree. Its operations are generators, for `yield from` in a search.

    ThinkRL builds one for each problem, with a seed of its own, so that its samples do not depend
    on the other problems. When the budget of tokens runs out, they return fewer results.

    Attributes:
        task: The problem.
        problem: Its rules.
        root: The tree.
        num_tokens: The tokens generated so far.
        num_samples: The sequences sampled so far.
        failures: Why the scorer gave no score, for each time that it did not.
    """

    def __init__(
        self, task: Task, context: SearchContext, seed: int, budget: int | None = None
    ) -> None:
        self.task, self.context, self.problem = task, context, context.problem
        self.root = Node(task.prompt_ids)
        self.num_tokens = self.num_samples = 0
        self.failures: list[str] = []
        self._seed = seed
        self._budget = math.inf if budget is None else budget
        self._tokenizer = context.renderer.tokenizer

    @property
    def is_spent(self) -> bool:
        """Whether the budget is used up."""
        return self.num_tokens >= self._budget

    def expand(self, nodes: Sequence[Node], width: int, max_new_tokens: int) -> Work[list[Node]]:
        """Sample `width` next steps for each node, and return the new ones that are valid."""
        # In turns, so that a budget that runs out is shared among the nodes.
        parents = [node for _ in range(width) for node in nodes if self._room(node) > 0]
        stop = (*self.context.params.stop, self.context.separator)
        traces = yield from self._sample(
            [self._request(node, min(max_new_tokens, self._room(node)), stop) for node in parents]
        )
        known = {child for node in nodes for child in node.children}
        children = []
        for parent, trace in zip(parents, traces, strict=False):
            spans = split_steps(self._tokenizer, trace, self.context.separator)
            span = Span(spans[0].start, spans[-1].stop, "".join(span.text for span in spans))
            has_ended = self._has_ended(trace, span.text)
            if span.text.strip() or (has_ended and parent is not self.root):
                status = "finished" if has_ended else _status_of_unfinished(trace)
                children.append(self._add(parent, trace, span, status))
        return [node for node in dict.fromkeys(children) if node.is_sound and node not in known]

    def complete(self, nodes: Sequence[Node]) -> Work[list[Node]]:
        """Sample one solution to its end from each node, and return the last step of each."""
        starts = {index: node for index, node in enumerate(nodes) if self._room(node) > 0}
        stop = self.context.params.stop
        requests = [self._request(node, self._room(node), stop) for node in starts.values()]
        traces = dict(zip(starts, (yield from self._sample(requests)), strict=False))
        return [
            self._add_all(node, traces[index]) if index in traces else node
            for index, node in enumerate(nodes)
            if index in traces or index not in starts
        ]

    def add_thought(self, parent: Node, text: str) -> Node:
        """Add a step that was written elsewhere than at this place in the tree."""
        text += self.context.separator
        token_ids = tuple(self._tokenizer.encode(text, add_special_tokens=False))
        is_last = self.problem.concludes(self.task, (*parent.steps, text.strip()))
        status: Status = "finished" if is_last else "open"
        status = "cut_off" if len(token_ids) > self._room(parent) else status
        return self._add(parent, Trace(token_ids, ()), Span(0, len(token_ids), text), status)

    def score(self, nodes: Sequence[Node]) -> Work[None]:
        """Have the step scorer rate every step on the way to these nodes that has no score yet."""
        paths = [[step for step in node.path if step.text.strip()] for node in dict.fromkeys(nodes)]
        paths = [path for path in paths if any(step.score is None for step in path)]
        starts = [[step.score is None for step in path].index(True) for path in paths]
        pairs = list(zip(paths, starts, strict=True))
        results = yield [Solution(self.task, path[-1].steps, start) for path, start in pairs]
        for (path, start), scores in zip(pairs, results, strict=True):
            if isinstance(scores, Failure):
                self.failures.append(scores.reason)
                continue
            for step, score in zip(path[start:], scores, strict=True):
                step.score = score
        for node in nodes:
            if node.parent is not None and not node.text.strip():
                node.score = node.parent.score

    def ask(self, questions: Sequence[str], max_new_tokens: int) -> Work[list[str]]:
        """Put questions about the problem to the model, and return the replies that it can give."""
        prompts = [self.context.renderer.encode_prompt(text).token_ids for text in questions]
        room = (self.context.renderer.max_tokens or math.inf) - max_new_tokens
        params = self.context.params.model_copy(update={"max_new_tokens": max_new_tokens})
        traces = iter(
            (yield from self._sample([Request(p, params) for p in prompts if len(p) <= room]))
        )
        replies = []
        for prompt in prompts:
            trace = next(traces, None) if len(prompt) <= room else None
            lines = split_steps(self._tokenizer, trace, "\n") if trace else []
            # The line that the limit cut off may say something else than was meant.
            whole = lines[:-1] if trace and trace.finish_reason == "length" else lines
            replies.append("".join(line.text for line in whole))
        return replies

    def answer(self, node: Node) -> str | None:
        """Return a finished solution's final answer."""
        return self.problem.answer(self.task, node.steps) if node.status == "finished" else None

    def is_correct(self, node: Node) -> bool | None:
        """Grade a solution by the reference answer. One that is not finished is wrong."""
        steps = node.steps if node.status == "finished" else ()
        return self.problem.is_correct(self.task, steps)

    def _sample(self, requests: Sequence[Request]) -> Work[list[Trace]]:
        """Sample in batches that cannot overspend, even if every request runs to its limit."""
        traces: list[Trace] = []
        while len(traces) < len(requests) and not self.is_spent:
            left, batch = self._budget - self.num_tokens, list[Request]()
            for request in requests[len(traces) :]:
                limit = request.params.max_new_tokens
                if batch and limit > left:
                    break
                params = request.params.model_copy(update={"max_new_tokens": int(min(limit, left))})
                batch.append(
                    Request(request.prompt_ids, params, derive_seed(self._seed, self.num_samples))
                )
                left -= limit
                self.num_samples += 1
            sampled = yield batch
            self.num_tokens += sum(sum(trace.loss_mask) for trace in sampled)
            traces += sampled
        return traces

    def _request(self, node: Node, max_new_tokens: int, stop: tuple[str, ...]) -> Request:
        params = self.context.params.model_copy(
            update={"max_new_tokens": max_new_tokens, "stop": stop}
        )
        return Request(self.root.token_ids + node.written_ids, params)

    def _room(self, node: Node) -> int:
        return self.context.params.max_new_tokens - len(node.written_ids)

    def _has_ended(self, trace: Trace, text: str) -> bool:
        return trace.finish_reason == "stop_token" or any(
            s in text for s in self.context.params.stop
        )

    def _add_all(self, node: Node, trace: Trace) -> Node:
        *earlier, last = split_steps(self._tokenizer, trace, self.context.separator)
        ending: Status = "cut_off" if trace.finish_reason == "length" else "finished"
        for span in (*earlier, last):
            node = self._add(node, trace, span, ending if span is last else "open")
            if node.status != "open":
                break
        return node

    def _add(self, parent: Node, trace: Trace, span: Span, status: Status) -> Node:
        """Return the parent's child for a step: a new one, unless it has that step already."""
        steps = (*parent.steps, span.text.strip())
        if status != "cut_off" and steps[-1]:
            if not self.problem.is_legal(self.task, steps):
                status = "invalid"
            elif self.problem.is_final(self.task, steps):
                status = "finished"
        for child in parent.children:
            was = "open" if child.status == "pruned" else child.status
            if (child.text.strip(), was) == (steps[-1], status):
                return child
        own = slice(span.start, span.stop)
        logprobs = trace.sampler_logprobs and trace.sampler_logprobs[own]
        return Node(
            trace.token_ids[own], span.text, parent=parent, status=status, logprobs=logprobs
        )


def _status_of_unfinished(trace: Trace) -> Status:
    return "cut_off" if trace.finish_reason == "length" else "open"
