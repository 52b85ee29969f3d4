"""What the tests of kernels and precisions share."""

import pytest
import torch

from tests import tiny
from thinkrl.data import Batch

in_each_half_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_scores_as_transformers(policy, atol=1e-4, tolerance=1e-4):
    """Compare log-probs and gradients with float32 on the CPU, where the model is left."""
    model, rows = policy.model, tiny.grouped_rows()
    logprobs = policy.score(Batch.from_mapping(rows)).logprobs.cpu()
    gradient = tiny.gradient_of(logprobs.sum(), model).cpu()
    expected = tiny.score_one_by_one(model.cpu(), rows)[0]
    torch.testing.assert_close(logprobs, expected, atol=atol, rtol=0)
    tiny.assert_same_direction(gradient, tiny.gradient_of(expected.sum(), model), tolerance)
