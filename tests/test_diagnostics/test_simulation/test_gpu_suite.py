"""The `gpu` tests run on the simulated card, in processes that exist for it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]
RUNS = TESTS / "test_engine"


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize(
    "paths",
    [pytest.param([RUNS], marks=pytest.mark.exhaustive), [TESTS, "--ignore", RUNS]],
    ids=["runs", "the rest"],
)
def test_the_gpu_tests_pass_on_the_simulated_card(paths, tmp_path):
    options = ["-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *paths],
        env=os.environ | {"THINKRL_TEST_GPU": "simulated"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 30
