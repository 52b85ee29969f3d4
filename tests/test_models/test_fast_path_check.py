"""What the probe takes for rounding."""

import pytest
import torch

from thinkrl.models.attention.fast_path_check import check_paths_agree
from thinkrl.models.attention.interface import UnsupportedLayerError


def check(num_tokens, value, precision):
    expected = torch.ones(5, 12, 8)
    actual = expected.clone()
    actual.view(60, 8)[:num_tokens] = value
    check_paths_agree(actual, expected, precision)


def test_one_unstable_token_that_three_rows_share_is_rounding_in_half_precision():
    check(3, -1, torch.bfloat16)


@pytest.mark.parametrize(
    "case", [(4, -1, torch.bfloat16), (1, torch.nan, torch.bfloat16), (1, -1, torch.float32)]
)
def test_any_more_is_not(case):
    with pytest.raises(UnsupportedLayerError):
        check(*case)
