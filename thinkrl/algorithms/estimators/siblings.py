"""Advantages for the steps of a tree rollout, whose rows give a shared step the same id."""

import statistics

import torch
from torch import Tensor

from thinkrl.algorithms.estimators.base import AdvantageEstimator, within_groups
from thinkrl.data.batch import Batch

Node = tuple[int, ...]


class Siblings(AdvantageEstimator):
    """The value of a step's subtree, less the mean of its own and its siblings'.

    A leaf's value is its reward, and any other step's is the mean of its children's.
    """

    compares_groups = needs_tree = True

    @within_groups
    def loss_mask(self, batch: Batch) -> Tensor:
        """Leave each shared step in one row only."""
        mask, once = batch["loss_mask"], torch.zeros_like(batch["loss_mask"])
        counted: set[Node] = set()
        for row, leaf in _leaves(batch, mask.any(1)).items():
            for node in _path_to(leaf) - counted:
                counted.add(node)
                once[row] |= mask[row] & (batch["step_ids"][row] == node[-1])
        return once

    @within_groups
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        rewards = rewards - penalties.sum(1)
        leaves = _leaves(batch, rewards.isfinite())
        values = {leaf: float(rewards[row]) for row, leaf in leaves.items()}
        for depth in range(max(map(len, values), default=0), 1, -1):
            siblings: dict[Node, list[float]] = {}
            for node in (node for node in values if len(node) == depth):
                siblings.setdefault(node[:-1], []).append(values[node])
            values |= {parent: statistics.mean(children) for parent, children in siblings.items()}
        advantages = torch.zeros_like(penalties)
        for row, leaf in leaves.items():
            for node in _path_to(leaf):
                advantage = values[node] - values[node[:-1]]
                advantages[row, batch["step_ids"][row] == node[-1]] = advantage
        return advantages


def _leaves(batch: Batch, is_wanted: Tensor) -> dict[int, Node]:
    """Name each wanted row's last step by its group, and the ids of the steps that lead to it."""
    batch.require("step_ids")
    steps = {row: batch["step_ids"][row] for row in is_wanted.nonzero()[:, 0].tolist()}
    return {
        row: (int(batch["group_ids"][row]), *ids[ids > 0].unique_consecutive().tolist())
        for row, ids in steps.items()
    }


def _path_to(leaf: Node) -> set[Node]:
    return {leaf[: depth + 1] for depth in range(1, len(leaf))}
