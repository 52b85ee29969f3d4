"""The bound on oneDNN's kernels, as oneDNN's own log shows it."""

import os
import subprocess
import sys

import pytest
import torch

SHAPES = 100
PROGRAM = f"""
import torch
from thinkrl.utils.allocator import bound_kernel_caches

bound_kernel_caches()
for rows in [*range(2, 2 + {SHAPES}), 2]:
    torch.ops.mkldnn._linear_pointwise(torch.ones(rows, 8), torch.ones(8, 8), None, "none", [], "")
"""


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("own_setting", "made_again"), [({}, 1), ({"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024"}, 0)]
)
def test_an_old_kernel_is_dropped_unless_the_user_keeps_more(own_setting, made_again):
    env = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    env |= {"ONEDNN_VERBOSE": "profile_create", **own_setting}

    log = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True)

    made = [line for line in log.splitlines() if "create:cache_miss" in line]
    assert len(made) == SHAPES + made_again
