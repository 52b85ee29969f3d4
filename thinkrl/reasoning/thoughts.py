"""Tree of Thoughts (arXiv 2305.10601), in which the model also judges its own steps."""

import re
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from thinkrl.reasoning.batching import Work
from thinkrl.reasoning.explorer import Explorer
from thinkrl.reasoning.search import StepSearch, best_first, prune
from thinkrl.rollouts.tree import Node

_VALUES = {"sure": 20.0, "likely": 1.0, "impossible": 0.001}
_RATING = re.compile(rf"(?<!not )\b({'|'.join(_VALUES)})\b")
_UNREADABLE = "the model gave no readable judgement within search.max_reply_tokens and the budget"
_BULLET = re.compile(r"^\s*(?:[-*]|\d+[.)])\s+")


class TreeOfThoughts(StepSearch):
    """Gets thoughts, has them judged, and goes on from the best: by level, or depth first."""

    thoughts: Literal["sample", "propose"] = "propose"
    """Sample each next step on its own, or ask for a list and take up to `width` of its lines."""
    judge: Literal["value", "vote", "scorer"] = "value"
    """The model rates each state, or names the best of them, or the step scorer rates them."""
    judgements: PositiveInt = 3
    """How often the model is asked. Ratings add up: 20 for sure, 1 for likely, else 0.001."""
    order: Literal["breadth", "depth"] = "breadth"
    """Keep the best of each level, or follow the best step and backtrack from dead ends."""
    beams: PositiveInt = 5
    """The states that are kept of each level; or depth first, tried below each node."""
    prune_below: float = 0.5
    """Depth first, a state that scores less is given up."""
    max_nodes: PositiveInt = 100
    """Depth first, the most states to expand."""
    max_reply_tokens: PositiveInt = 128
    """The most tokens in a list of thoughts, or in a judgement."""

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.order == "breadth":
            self.reject_unused("unless order is depth", "prune_below", "max_nodes")
        if self.judge == "scorer":
            self.reject_unused("when the judge is the scorer", "judgements")
        if self.thoughts == "propose":
            self.reject_unused("unless thoughts is sample", "max_step_tokens")
        return self

    @property
    def needs_scorer(self) -> bool:
        return self.judge == "scorer"

    def run(self, explorer: Explorer) -> Work[list[Node]]:
        return self._by_level(explorer) if self.order == "breadth" else self._depth_first(explorer)

    def _by_level(self, explorer: Explorer) -> Work[list[Node]]:
        live, finished = [explorer.root], []
        for _ in range(self.max_steps):
            ranked = yield from self._best_children(explorer, live)
            finished += [node for node in ranked if node.status == "finished"]
            live = [node for node in ranked[: self.beams] if node.status == "open"]
            prune(ranked[self.beams :])
            if not live:
                break
        return finished

    def _depth_first(self, explorer: Explorer) -> Work[list[Node]]:
        waiting = [explorer.root]
        for _ in range(self.max_nodes):
            if not waiting or waiting[-1].status == "finished" or explorer.is_spent:
                break
            ranked = yield from self._best_children(explorer, [waiting.pop()])
            kept = [
                node
                for node in ranked[: self.beams]
                if (node.score or 0) >= self.prune_below
                and (node.status == "finished" or len(node.path) < self.max_steps)
            ]
            prune([node for node in ranked if node not in kept])
            waiting += reversed(kept)
        finished = (node for node in explorer.root.walk() if node.status == "finished")
        return best_first(list(finished))

    def _best_children(self, explorer: Explorer, nodes: Sequence[Node]) -> Work[list[Node]]:
        if self.thoughts == "sample":
            children = yield from explorer.expand(nodes, self.width, self.max_step_tokens)
        else:
            children = yield from self._propose(explorer, nodes)
        # A state that is reached a second way scores 0, and costs no judgement.
        firsts: dict[object, Node] = {}
        for child in children:
            state = (explorer.problem.state(explorer.task, child.steps), child.status)
            child.score = None if firsts.setdefault(state, child) is child else 0.0
        judge = {"value": self._value, "vote": self._vote}.get(self.judge)
        distinct = list(firsts.values())
        yield from judge(explorer, distinct) if judge else explorer.score(distinct)
        return best_first(children)

    def _propose(self, explorer: Explorer, nodes: Sequence[Node]) -> Work[list[Node]]:
        problem, task = explorer.problem, explorer.task
        questions = [problem.propose_prompt(task, node.steps) for node in nodes]
        replies = yield from explorer.ask(questions, self.max_reply_tokens)
        children = []
        for node, reply in zip(nodes, replies, strict=True):
            lines = (_BULLET.sub("", line).strip() for line in reply.splitlines())
            thoughts = list(dict.fromkeys(filter(None, lines)))[: self.width]
            children += [explorer.add_thought(node, thought) for thought in thoughts]
        return [child for child in children if child.is_sound]

    def _value(self, explorer: Explorer, nodes: Sequence[Node]) -> Work[None]:
        questions = [explorer.problem.value_prompt(explorer.task, n.steps) for n in nodes]
        repeated = [question for question in questions for _ in range(self.judgements)]
        replies = iter((yield from explorer.ask(repeated, self.max_reply_tokens)))
        for node in nodes:
            ratings = [_RATING.findall(next(replies).lower()) for _ in range(self.judgements)]
            if any(ratings):
                node.score = sum(_VALUES[found[-1]] for found in ratings if found)
            else:
                explorer.failures.append(_UNREADABLE)

    def _vote(self, explorer: Explorer, nodes: Sequence[Node]) -> Work[None]:
        votes = ["1"] * self.judgements
        if len(nodes) > 1:
            question = explorer.problem.vote_prompt(explorer.task, [n.steps for n in nodes])
            replies = yield from explorer.ask([question] * self.judgements, self.max_reply_tokens)
            votes = [numbers[-1] for reply in replies if (numbers := re.findall(r"\d+", reply))]
        counts = [float(votes.count(str(number + 1))) for number in range(len(nodes))]
        if nodes and not any(counts):
            explorer.failures.append(_UNREADABLE)
            return
        for node, count in zip(nodes, counts, strict=True):
            node.score = count
