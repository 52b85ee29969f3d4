"""The peers' reference cases, and a policy that lets an algorithm be run on their numbers."""

import copy
import json
from pathlib import Path

import pytest
import torch

from thinkrl.data import Batch
from thinkrl.models import Policy, Scores

CASES = json.loads(Path(__file__).with_name("reference_losses.json").read_text())["cases"]


def cases(kind, keep=lambda case: True):
    chosen = [case for case in CASES if case["kind"] == kind and keep(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])


def tensors(values):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def assert_matches(actual, expected):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.detach().double(), expected, rtol=1e-7, atol=1e-8)


class TablePolicy(Policy):
    """Its scores are its weights, so their gradient is the one that the cases state."""

    def __init__(self, table):
        super().__init__()
        self.table = torch.nn.Parameter(table.clone())

    def score(self, batch, want=("logprobs",)):
        mask = batch["loss_mask"]
        scores = torch.where(mask, self.table[batch["row"], : mask.shape[1]], 0)
        return Scores(dict.fromkeys(want, scores))

    def split(self, batch, max_tokens):
        units = batch.get("unit_ids", torch.arange(batch.num_rows))
        return [(units == unit).nonzero()[:, 0].tolist() for unit in units.unique()]

    def frozen_copy(self):
        return copy.deepcopy(self)

    def save_pretrained(self, folder):
        raise NotImplementedError


def table_batch(mask, *, prepared=False, **columns):
    columns = {
        "input_ids": torch.zeros_like(mask).long(),
        "attention_mask": torch.ones_like(mask).bool(),
        "loss_mask": mask.bool(),
        "row": torch.arange(len(mask)),
        **{name: column for name, column in columns.items() if column is not None},
    }
    return Batch(columns, prepared=prepared)
