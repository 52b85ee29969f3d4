"""Compiling the C kernels, and working without them."""

import logging
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.test_models.cases import TYPICAL, few
from tests.test_models.test_gpu.helpers import assert_scores_as_transformers
from tests.test_sampling.test_cache import assert_as_transformers
from tests.test_sampling.test_local import make_requests, make_sampler
from thinkrl.models import CausalPolicy
from thinkrl.models.kernels import native

load_afresh = native.library.__wrapped__


@pytest.mark.usefixtures("c_kernels")
def test_they_are_built_once_and_again_for_another_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a folder"))
    monkeypatch.setattr(native, "_FLAGS", [*native._FLAGS, "-O0"])

    def built():
        assert load_afresh() is not None
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/thinkrl/*")}

    first = built()
    assert built() == first
    monkeypatch.setenv("CC", "cc -D__ANOTHER_INSTRUCTION_SET__")
    assert (len(first), len(built())) == (1, 2)


@pytest.mark.usefixtures("c_kernels")
def test_a_damaged_copy_is_built_again(tmp_path, monkeypatch):
    name = Path(native.library()._name).name
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "thinkrl").mkdir()
    (tmp_path / "thinkrl" / name).touch()
    assert load_afresh() is not None


def test_a_user_without_a_home_goes_without_them(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 987_654)
    assert load_afresh() is None


@pytest.mark.parametrize(
    ("name", "value"),
    [("CC", "false"), ("CC", "no-such-compiler"), ("CC", "'cc"), ("XDG_CACHE_HOME", __file__)],
)
def test_where_they_cannot_be_built_the_log_says_what_they_need(name, value, monkeypatch, caplog):
    monkeypatch.setenv(name, value)
    with caplog.at_level(logging.INFO, "thinkrl"):
        assert load_afresh() is None
    assert "They need Linux, GCC" in caplog.text


@pytest.mark.usefixtures("without_c_kernels")
@pytest.mark.parametrize(
    "architecture", few(tiny.FAST_ARCHITECTURES, *TYPICAL, "deepseek_v3", "gemma2")
)
def test_without_them_sampling_and_scoring_equal_transformers(architecture):
    model = tiny.make_model(architecture)
    assert_as_transformers(model, make_sampler(model, max_concurrent=5).sample(make_requests()))
    assert_scores_as_transformers(CausalPolicy(model))


@pytest.mark.parametrize("shape", [(3, 5), (513, 257)])
def test_an_empty_tensor_is_aligned_and_contiguous(shape):
    tensor = native.empty(*shape)
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 64) == (shape, torch.float32, 0)
    assert tensor.is_contiguous()
