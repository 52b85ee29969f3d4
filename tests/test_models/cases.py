"""Choosing the cases of a matrix that `make test` runs."""

import pytest

# Learnt and rotary positions, sinks with windows and experts, a recurrence, and the plain path.
TYPICAL = ("gpt2", "qwen3", "gpt_oss", "qwen3_5_text", "bloom", "mamba")


def few(values, *kept):
    """Return the values as parameters. Those that are not `kept` run only under `make test-all`."""
    return [v if v in kept else pytest.param(v, marks=pytest.mark.exhaustive) for v in values]
