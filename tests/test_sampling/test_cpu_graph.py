"""Replayed decoding passes on a CPU give what the passes themselves do."""

import ctypes
from unittest.mock import patch

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from tests import tiny
from tests.test_models.cases import few
from tests.test_sampling.test_local import make_requests, make_sampler
from thinkrl.data import Batch
from thinkrl.models.kernels import cpu_linear
from thinkrl.models.kernels.elementwise import swiglu
from thinkrl.sampling import cpu_graph
from thinkrl.sampling.cpu_graph import CpuGraph

NUM_PASSES, NUM_TOKENS = 10, 70
DENSE = ["llama", "phi", "gemma3_text", "gpt2"]


def run_passes(function, graph=None):
    """Return how often the function itself ran, once each result has been checked against it."""
    graph, calls = graph or CpuGraph(), []
    inputs = torch.randn(NUM_PASSES, 4, 6, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        actual = [graph.run(lambda x: calls.append(1) or function(x), x.clone()) for x in inputs]
        torch.testing.assert_close(actual, [function(x.clone()) for x in inputs], atol=0, rtol=0)
    return len(calls)


def counting_replays():
    own = cpu_graph._Recorder.replay
    return patch.object(cpu_graph._Recorder, "replay", autospec=True, side_effect=own)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: swiglu(x.T, (x + 1).T).sum(0),
        lambda x: torch.cat(x.topk(2, dim=1), dim=1),
        lambda x: torch.zeros(4, 6).add_(x).mul_(2),
        lambda x: torch.tensor([1.0] * 6).add_(x[0]),
        lambda x: x.T.reshape(-1)[3:].cumsum(0),
    ],
    ids=["c_kernel", "two_results", "in_place", "constant_written_to", "views"],
)
def test_a_replay_gives_the_same_bits_without_running_the_function(function, c_kernels):
    assert run_passes(function) == 5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.sum() > 0 else x,
        lambda x: x * x[0].tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x[x > 0].sum(),
        lambda x: (x * 2).t_()[0],
        lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value,
        torch.inference_mode()(lambda x: x.double() * 2),
    ],
    ids=["branch", "tolist", "numpy", "mask", "in_place_view", "address", "inference_mode"],
)
def test_a_pass_that_depends_on_values_is_never_replayed(function):
    assert run_passes(function) == NUM_PASSES


def test_large_activations_are_not_held(monkeypatch):
    monkeypatch.setattr(cpu_graph, "_MOST_BYTES", 4 * 4 * 6)
    assert run_passes(torch.neg) == 5
    assert run_passes(lambda x: x.neg().neg()) == NUM_PASSES


def test_other_shapes_and_replaced_tensors_are_recorded_anew():
    graph, weights = CpuGraph(), [torch.ones(1)]
    for size, factor in [(3, 1.0), (1, 1.0), (1, 2.0)]:
        if factor != 1:
            weights[0] = torch.full((1,), factor)
            graph.forget()
        for value in range(NUM_PASSES):
            output = graph.run(lambda x: x * weights[0], torch.full((size,), value))
            assert output.tolist() == [value * factor] * size


def sample_and_check(model):
    """Return how many passes were replayed, once the log-probs have been checked."""
    sampler = make_sampler(model, stop_tokens=[])
    with counting_replays() as replay:
        batch = Batch.from_traces(sampler.sample(make_requests(max_new_tokens=NUM_TOKENS)))
    expected = tiny.score_one_by_one(model, batch)[0]
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=1e-4, rtol=0)
    return replay.call_count


@pytest.mark.parametrize("architecture", few(DENSE, "llama"))
def test_replayed_logprobs_are_those_of_transformers_across_resizes_of_the_cache(
    architecture, monkeypatch, c_kernels
):
    monkeypatch.setattr(cpu_linear, "_LEAST_WEIGHTS", 0)
    num_replays = sample_and_check(tiny.make_model(architecture))
    # The first token needs no pass, four wait, one is recorded, and so is one after each resize.
    assert NUM_TOKENS / 2 < num_replays < NUM_TOKENS - 6


def test_inference_mode_gives_the_same_logprobs(c_kernels):
    model = tiny.make_model("llama")
    with torch.inference_mode():
        assert sample_and_check(model) == 0


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_of_the_user_sees_every_pass(is_global, c_kernels):
    model, seen = tiny.make_model("llama"), []
    sampler, norm = make_sampler(model, stop_tokens=[]), model.model.norm
    register = register_module_forward_hook if is_global else norm.register_forward_hook
    with register(lambda module, *_: seen.append(module)):
        sampler.sample(make_requests(max_new_tokens=NUM_TOKENS))
    assert seen.count(norm) >= NUM_TOKENS
