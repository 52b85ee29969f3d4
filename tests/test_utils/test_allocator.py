"""Keeping freed memory, and the bound on oneDNN's kernels, each in a process of its own."""

import os
import platform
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
FAULTS = """
import resource
from thinkrl.utils.allocator import keeping_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(80 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with keeping_freed_memory():
    faults()
    within = faults()
print(within, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_freed_block_is_used_again_within_the_block_only():
    within, after = map(int, subprocess.check_output([sys.executable, "-c", FAULTS]).split())
    assert within < after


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
