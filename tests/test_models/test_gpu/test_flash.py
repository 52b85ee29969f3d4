import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given

from tests import tiny
from tests.devices import on_each_device
from tests.test_models.cases import few
from tests.test_models.test_gpu.helpers import (
    assert_scores_as_transformers,
    in_each_half_precision,
)
from tests.test_models.test_packing import (
    CPU,
    assert_attends_as_each_row_alone,
    saved_elements,
    sequence_lists,
    softcaps,
    windows,
)
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.attention import flash
from thinkrl.models.attention.interface import AttentionOptions
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.sampling import LocalSampler, Request, SamplingParams
from thinkrl.utils.accelerator import accelerator_of


def reference_kernel(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    softcap,
):
    """What flash-attn 2.8 documents for `flash_attn_varlen_func`, and checks of its arguments."""
    assert q.dtype == k.dtype == v.dtype
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        scores = softmax_scale * torch.einsum("qhd,khd->hqk", q[a:b], k[c:d])
        if softcap > 0:
            scores = softcap * (scores / softcap).tanh()
        if causal:
            left, offset = window_size[0], (d - c) - (b - a)
            visible = torch.ones(b - a, d - c).tril(offset).bool()
            visible = visible if left == -1 else visible.triu(offset - left)
            scores = scores.masked_fill(~visible, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[c:d]))
    return torch.cat(outputs)


@pytest.fixture(autouse=True)
def _forget_the_import():
    flash._import_kernel.cache_clear()
    yield
    flash._import_kernel.cache_clear()


@pytest.fixture
def install(monkeypatch):
    """Installs a kernel as flash-attn, for any device and dtype, and returns a log of its calls."""

    def run(kernel=reference_kernel):
        calls = []

        def logged(*states, **options):
            calls.append(options)
            return kernel(*states, **options)

        module = SimpleNamespace(flash_attn_varlen_func=logged)
        monkeypatch.setitem(sys.modules, "flash_attn", module)
        monkeypatch.setattr(flash, "_is_supported", lambda device, dtype: True)
        return calls

    return run


@given(sequence_lists, windows, softcaps)
def test_chains_equal_attention_over_each_sequence(sequences, window, softcap):
    tree = PrefixTree.build(sequences, CPU)
    chains = flash.FlashTreeAttention(tree, reference_kernel, torch.float64, window=window)
    assert_attends_as_each_row_alone(chains, tree, sequences, window, softcap, has_sinks=False)


@pytest.mark.parametrize(("architecture", "num_calls"), [("gemma2", 2), ("gpt_oss", 0)])
def test_windows_and_caps_go_to_the_kernel_and_sinks_do_not(architecture, num_calls, install):
    calls, policy = install(), CausalPolicy(tiny.make_model(architecture))
    calls.clear()
    assert_scores_as_transformers(policy)
    assert len(calls) == num_calls


@pytest.mark.parametrize("ignored", [{"window_size": (-1, -1)}, {"softcap": 0.0}])
def test_a_kernel_that_ignores_a_window_or_a_cap_is_not_used(ignored, install, caplog):
    install(lambda *states, **options: reference_kernel(*states, **options | ignored))
    policy = CausalPolicy(tiny.make_model("gemma2", attn_logit_softcapping=50.0))
    assert "off by" in caplog.text
    assert_scores_as_transformers(policy)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("keys_per_node", "num_calls"), [(4, 1), (1, 3)])
@pytest.mark.parametrize("architecture", few(["gpt2", "qwen3"], "qwen3"))
def test_scores_and_gradients_equal_those_of_transformers(
    architecture, keys_per_node, num_calls, checkpointing, install, monkeypatch
):
    calls = install()
    monkeypatch.setattr(flash, "_KEYS_PER_NODE", keys_per_node)
    policy = CausalPolicy(tiny.make_model(architecture), activation_checkpointing=checkpointing)
    calls.clear()
    assert_scores_as_transformers(policy)
    assert len({id(call["cu_seqlens_q"]) for call in calls}) == num_calls


def test_prompts_are_prefilled_by_the_kernel(install):
    calls, model = install(), tiny.make_model()
    sampler = LocalSampler(CausalPolicy(model), tiny.make_tokenizer())
    calls.clear()
    params = SamplingParams(max_new_tokens=4)

    traces = sampler.sample([Request(p, params) for p in [(5, 6, 7), (5, 6), (5, 8, 9), (4,)]])

    assert len(calls) == model.config.num_hidden_layers
    batch = Batch.from_traces(traces)
    expected = tiny.score_one_by_one(model, batch)[0]
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=2e-4, rtol=0)


def test_a_prompt_that_goes_on_from_the_cache_is_prefilled_by_the_kernel(install):
    calls, model = install(), tiny.make_model("gemma2")
    sampler = LocalSampler(CausalPolicy(model), tiny.make_tokenizer(), stop_tokens=[])
    params = SamplingParams(max_new_tokens=4)
    firsts = sampler.sample([Request(p, params) for p in [(5, 6, 7) * 12, (4, 5) * 20]])
    calls.clear()

    traces = sampler.sample([Request(t.token_ids + (8,) * n, params) for n, t in enumerate(firsts)])

    assert [call["cu_seqlens_q"].tolist() for call in calls] == [[0, 2, 3]] * 2
    batch = Batch.from_traces(traces)
    expected = tiny.score_one_by_one(model, batch)[0]
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=2e-4, rtol=0)


def test_many_answers_to_a_long_prompt_take_memory_linear_in_the_pack():
    tree = PrefixTree.build([[0] * 100 + [answer] for answer in range(50)], CPU)
    states = [torch.randn(1, 1, 150, 4, requires_grad=True) for _ in range(3)]
    gathered = []

    def kernel(q, k, v, **options):
        gathered.append(len(k))
        return reference_kernel(q, k, v, **options)

    attention = flash.FlashTreeAttention(tree, kernel, torch.float32)
    assert sum(saved_elements(lambda: attention(*states, AttentionOptions(1.0)))) <= 3 * 150 * 4
    assert sum(gathered) == 50 * 101
    assert max(gathered) <= 8 * 150


def _refuses(*states, **options):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (_refuses, "Ampere"),
        (lambda *s, **o: reference_kernel(*s, **{**o, "causal": False}), "off by"),
        (lambda q, k, v, **o: reference_kernel(q, 0.9 * k.detach() + 0.1 * k, v, **o), "off by"),
        (lambda *s, **o: reference_kernel(*s, **o) * torch.nan, "off by nan"),
    ],
)
def test_a_faulty_kernel_is_reported_once_at_load_and_not_used(kernel, message, install, caplog):
    calls = install(kernel)
    policy = CausalPolicy(tiny.make_model())
    assert message in caplog.text
    calls.clear()
    assert_scores_as_transformers(policy)
    assert not calls
    assert caplog.text.count("does not run on flash-attn") == 1


@pytest.mark.parametrize("error", [None, "ImportError('undefined symbol')", "OSError('libcudart')"])
def test_a_package_that_does_not_load_is_no_error(error, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(flash, "_is_supported", lambda device, dtype: True)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    if error:
        (tmp_path / "flash_attn.py").write_text(f"raise {error}")
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["flash_attn"]
    assert_scores_as_transformers(CausalPolicy(tiny.make_model()))
    assert caplog.text.count("does not load") == bool(error)


@on_each_device
@in_each_half_precision
def test_half_precision_without_flash_attn_stays_near_float32(dtype, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    model = tiny.make_model(initializer_range=0.05).to(device)
    policy = CausalPolicy(model, compute_dtype=dtype)
    (kind,) = policy.mixing_layers.attention_kinds
    has_flash = device != "cpu" and accelerator_of(policy.device).has_bfloat16
    assert (flash.find_kernel(policy.device, dtype, kind) is not None) == has_flash
    assert_scores_as_transformers(policy, 0.03, 0.03)


@on_each_device
@in_each_half_precision
def test_half_precision_with_flash_attn_stays_near_float32(dtype, device, install):
    if device == "cpu":
        install()
    else:
        pytest.importorskip("flash_attn")
    flash._passes_probe.cache_clear()
    policy = CausalPolicy(tiny.make_model(initializer_range=0.05).to(device), compute_dtype=dtype)
    assert policy.attention_kernels() == ["flash-attn"]
    assert_scores_as_transformers(policy, 0.03, 0.03)


@on_each_device
def test_cudnn_is_off_on_a_gpu_also_for_a_layer_that_is_recomputed(device):
    torch.backends.cuda.enable_cudnn_sdp(True)
    model, seen = tiny.make_model().to(device), []
    policy = CausalPolicy(model, fast_path=False, activation_checkpointing=True)
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    policy.score(Batch.from_mapping(tiny.grouped_rows())).logprobs.sum().backward()
    assert seen == [device == "cpu"] * 2
