import math
import sys
from dataclasses import astuple, replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from tests.devices import only_on_cuda
from tests.test_rewards.episodes import make_episode
from thinkrl.data import Trace
from thinkrl.rollouts.metrics import summarise_rollouts
from thinkrl.utils import metrics
from thinkrl.utils.metrics import describe, entropy

NAN = math.nan
SKEWED = torch.randn(7, 31, generator=torch.Generator().manual_seed(0)).exp()


class SeemsOnGpu(torch.Tensor):
    is_cuda = True

    def cuda(self):
        return self


@pytest.fixture(autouse=True)
def _forget_the_import():
    metrics._load_cupy.cache_clear()
    yield
    metrics._load_cupy.cache_clear()


@pytest.fixture(
    params=["numpy", "stand-in", pytest.param("cupy", marks=[pytest.mark.gpu, only_on_cuda])]
)
def place(request, monkeypatch):
    """Puts a tensor where one library takes its statistics, and checks that it did."""
    if request.param == "numpy":
        yield lambda values: values
        return
    if request.param == "cupy":
        library = pytest.importorskip("cupy")
    else:
        library = SimpleNamespace(**vars(np))
        cupyx = SimpleNamespace(scipy=scipy)
        modules = {"cupy": library, "cupyx": cupyx, "cupyx.scipy.special": scipy.special}
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
    shared, from_dlpack = [], library.from_dlpack
    monkeypatch.setattr(library, "from_dlpack", lambda x: shared.append(1) or from_dlpack(x))
    yield lambda x: x.cuda() if request.param == "cupy" else x.as_subclass(SeemsOnGpu)
    assert shared


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.long])
def test_statistics_equal_scipys(dtype, place):
    values = SKEWED.to(dtype).T[::2].requires_grad_(dtype.is_floating_point)
    exact = values.detach().double().numpy().ravel()
    percentiles = scipy.stats.scoreatpercentile(exact, [0, 5, 50, 95, 100])
    shape = scipy.stats.skew(exact), scipy.stats.kurtosis(exact)
    expected = (exact.mean(), exact.std(), *shape, *percentiles)
    assert astuple(describe(place(values))) == pytest.approx(expected, rel=1e-12)
    assert entropy(place(values)) == pytest.approx(scipy.stats.entropy(exact), rel=1e-12)


@pytest.mark.parametrize("unit", [1.0, 1e-150, 1e150])
def test_one_success_in_four_at_any_scale(unit):
    # A Bernoulli variable: skewness (q - p) / sqrt(pq), and kurtosis (1 - 6pq) / pq.
    result = describe([0, 0, unit, 0])
    assert (result.mean / unit, result.std / unit) == pytest.approx((0.25, 3**0.5 / 4))
    assert (result.skewness, result.kurtosis) == pytest.approx((2 / 3**0.5, -2 / 3))
    assert (result.p50, result.p95 / unit) == pytest.approx((0, 0.85))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], [NAN] * 9),
        ([1.0, NAN], [NAN] * 9),
        ([1.0, -math.inf], [NAN] * 9),
        ([0.35], [0.35, 0, NAN, NAN] + [0.35] * 5),
        ([0.35] * 7, [0.35, 0, NAN, NAN] + [0.35] * 5),
    ],
)
def test_what_is_undefined_is_nan(values, expected, place):
    for given in (values, place(torch.tensor(values, dtype=torch.float64))):
        np.testing.assert_equal(list(astuple(describe(given))), expected)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [([2, 0, 2], math.log(2)), ([5], 0)]
    + [(weights, NAN) for weights in ([], [0, 0], [2, -1], [1, NAN], [1, math.inf])],
)
def test_entropy_needs_a_distribution(weights, expected, place):
    for given in (weights, place(torch.tensor(weights))):
        assert entropy(given) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "source",
    [
        "raise ImportError",
        "raise OSError('libcudart.so.12: cannot open shared object file')",
        "def ones(size): raise RuntimeError('CuPy failed to load libnvrtc.so.12')",
    ],
)
def test_a_cupy_that_cannot_load_is_no_error(source, tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(scipy=scipy))
    monkeypatch.setitem(sys.modules, "cupyx.scipy.special", scipy.special)
    # Set first, so that monkeypatch also removes what the import leaves behind.
    monkeypatch.setitem(sys.modules, "cupy", None)
    del sys.modules["cupy"]
    assert describe(SKEWED.as_subclass(SeemsOnGpu)) == describe(SKEWED)


def test_the_summary_of_a_step():
    def episode(text, reward):
        trace = Trace((1, *[8] * len(text)), (False, *[True] * len(text)))
        return replace(make_episode(text), traces=(trace,), reward=reward, rewards={"r": reward})

    same, different = [episode("a", 0.0)] * 2, [episode("bb", 0.0), episode("cccccc", 1.0)]
    summary = summarise_rollouts([same, different])

    expected = {
        "reward/mean": 0.25,
        "reward/std": 3**0.5 / 4,
        "reward/skewness": 2 / 3**0.5,
        "reward/kurtosis": -2 / 3,
        "rollout/length": 2.5,
        "rollout/length_p50": 1.5,
        "rollout/length_p95": 2 + 0.85 * 4,
        "rollout/answer_entropy": math.log(2) / 2,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
