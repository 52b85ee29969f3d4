"""Experts run in the run's precision, and their LoRA stays in its factors."""

import copy

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.test_models.cases import few
from tests.test_models.test_experts.mixtures import MIXTURES, make_mixture, padded_logprobs
from thinkrl.engine.ddp import DDPEngine
from thinkrl.engine.ranks import ALONE
from thinkrl.engine.sharded import ShardedEngine
from thinkrl.models import CausalPolicy
from thinkrl.models.experts.weights import LowRankWeight
from thinkrl.sampling import LocalSampler, Request, SamplingParams

ROWS = tiny.grouped_rows(num_groups=2, group_size=2)


class Watch(TorchDispatchMode):
    """Sees what torch computes: the dtypes of grouped matmuls, and new stacks of experts."""

    def __init__(self, model):
        super().__init__()
        stacks = [w for n, w in model.named_parameters() if w.ndim == 3 and "conv" not in n]
        self._shapes = {shape for w in stacks for shape in (w.shape, w.mT.shape)}
        self.dtypes, self.stacks = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if "grouped_mm" in str(func):
            self.dtypes |= {args[0].dtype, args[1].dtype}
        if not func.is_view and getattr(output, "shape", None) in self._shapes:
            self.stacks.append(str(func))
        return output


def with_adapter(model, **settings):
    """As another tool would make it, after some training."""
    names = [
        name
        for name, weight in model.named_parameters()
        if (weight.ndim == 3 and "conv" not in name)
        or name.endswith(("gate.weight", "router.weight"))
    ]
    settings = {"r": 3, "lora_alpha": 2, "init_lora_weights": False, **settings}
    config = peft.LoraConfig(target_modules=[], target_parameters=names, **settings)
    return peft.get_peft_model(model, config).eval()


def sample(policy, length=4):
    sampler = LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=())
    return sampler.sample(
        [Request((5, 6, 7), SamplingParams(max_new_tokens=length, temperature=0))]
    )


def assert_scores_as_peft(model, **options):
    expected = padded_logprobs(model, ROWS)
    expected_gradient = tiny.gradient_of(expected.sum(), model)
    policy = CausalPolicy(model, **options)

    with Watch(model) as watch:
        actual = policy.score(ROWS).logprobs
        gradient = tiny.gradient_of(actual.sum(), model)

    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    tiny.assert_same_direction(gradient, expected_gradient)
    assert watch.stacks == []
    return policy


@pytest.mark.parametrize("name", few(MIXTURES, "mixtral", "gpt_oss", "jetmoe", "llama4_text"))
def test_lora_scores_and_samples_as_peft_without_forming_the_experts(name):
    model = with_adapter(make_mixture(name))
    policy = assert_scores_as_peft(model, activation_checkpointing=True)

    with Watch(model) as watch:
        (trace,) = sample(policy)
    with Watch(model) as control:
        logits = model(torch.tensor([trace.token_ids]), use_cache=False).logits[0, 2:-1]

    assert list(trace.token_ids[3:]) == logits.argmax(1).tolist()
    assert watch.stacks == []
    assert control.stacks


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_lora_works_with_each_implementation_of_the_experts(name, implementation):
    model = make_mixture(name)
    model.set_experts_implementation(implementation)
    assert_scores_as_peft(with_adapter(model, use_rslora=True), fast_path=False)


def test_the_state_of_an_adapter_is_respected():
    model = with_adapter(make_mixture("qwen3_moe"))
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    model.base_model.active_adapter = model.active_adapter = "default"
    policy = assert_scores_as_peft(model)
    adapted = policy.score(ROWS).logprobs

    model.merge_adapter(["default", "second"])
    torch.testing.assert_close(policy.score(ROWS).logprobs, adapted, atol=1e-4, rtol=1e-4)
    with model.disable_adapter():
        base = policy.score(ROWS).logprobs
    expected = padded_logprobs(make_mixture("qwen3_moe"), ROWS)
    torch.testing.assert_close(base, expected, atol=1e-4, rtol=1e-4)


def test_a_frozen_copy_keeps_its_own_adapter():
    policy = CausalPolicy(with_adapter(make_mixture("gpt_oss")))
    before, frozen = policy.score(ROWS).logprobs, policy.frozen_copy()
    for weight in policy.parameters():
        if weight.requires_grad:
            weight.data.zero_()

    torch.testing.assert_close(frozen.score(ROWS).logprobs, before)
    assert not torch.allclose(policy.score(ROWS).logprobs, before, atol=1e-2)


def test_a_low_rank_weight_is_formed_for_a_use_that_it_does_not_know():
    weight, left, right = torch.randn(2, 4, 5), torch.randn(2, 4, 3), torch.randn(2, 3, 5)
    low_rank, formed = LowRankWeight.of(weight, left, right), weight + left @ right

    for use in (torch.tanh, lambda w: w[:, 1], lambda w: w[1].T, lambda w: torch.cat([w, w])):
        torch.testing.assert_close(use(low_rank), use(formed))


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_compute_in_the_precision_of_the_run(name, is_adapted):
    model = make_mixture(name, num_experts_per_tok=4)  # Rounding then changes no choice.
    model = with_adapter(model) if is_adapted else model
    expected = tiny.gradient_of(padded_logprobs(model, ROWS).sum(), model)
    policy = CausalPolicy(model, compute_dtype=torch.bfloat16, activation_checkpointing=True)

    with Watch(model) as training:
        gradient = tiny.gradient_of(policy.score(ROWS).logprobs.sum(), model)
    with Watch(model) as sampling:
        sample(policy)

    assert training.dtypes == sampling.dtypes == {torch.bfloat16}
    assert gradient.dtype == torch.float32
    tiny.assert_same_direction(gradient, expected, tolerance=0.15)
    # Two stacks in each of two layers are cast once, and not for each token.
    assert len(sampling.stacks) == 4


class OneShard(ShardedEngine, DDPEngine):
    def __init__(self, policy):
        self.ranks, self._device = ALONE, policy.device
        self._make_replicas([policy])


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_sharded_runs_sampling_copy_holds_the_experts_in_that_precision(name):
    policy = CausalPolicy(make_mixture(name), compute_dtype=torch.bfloat16)
    engine = OneShard(policy)

    with engine.unsharded(policy) as replica, Watch(policy) as watch:
        assert {w.dtype for w in replica.parameters() if w.ndim == 3} == {torch.bfloat16}
        samples = sample(replica)

    assert watch.stacks == []
    assert samples == sample(policy)
    with engine.unsharded(policy, to_save=True) as replica:
        assert {weight.dtype for weight in replica.parameters()} == {torch.float32}


def test_sampling_sees_weights_that_have_changed():
    model = make_mixture("mixtral")
    policy = CausalPolicy(model, compute_dtype=torch.bfloat16)
    (before,) = sample(policy)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data.neg_()

    (after,) = sample(policy)

    assert after == sample(CausalPolicy(copy.deepcopy(model), compute_dtype=torch.bfloat16))[0]
    assert after != before


@pytest.mark.parametrize(("width", "dtype"), [(12, torch.bfloat16), (7, None)])
def test_a_width_that_a_grouped_matmul_refuses_still_runs(width, dtype):
    model = make_mixture("mixtral", intermediate_size=width, num_experts_per_tok=4)
    oracle = copy.deepcopy(model)
    oracle.set_experts_implementation("eager")

    actual = CausalPolicy(model, compute_dtype=dtype).score(ROWS).logprobs

    tiny.assert_same_direction(actual, padded_logprobs(oracle, ROWS), 0.02 if dtype else 1e-5)
