import pytest
import torch

from thinkrl.models.kernels import native


@pytest.fixture
def kernels_called(monkeypatch, c_kernels):
    """The names of the C kernels that have run."""
    names, call = set(), native.call
    monkeypatch.setattr(native, "call", lambda name, *rest: (names.add(name), call(name, *rest)))
    return names


@pytest.fixture
def threads():
    """Sets their number for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
