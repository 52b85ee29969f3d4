import pytest
import torch

from tests import tiny
from tests.devices import GPU
from tests.test_models.cases import TYPICAL, few
from thinkrl import InputError
from thinkrl.algorithms.sft import SFT
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy


def random_projection(logprobs, entropy):
    factors = torch.randn(2, *logprobs.shape, generator=torch.Generator().manual_seed(0))
    return (logprobs * factors[0] + entropy * factors[1]).sum()


@pytest.mark.parametrize("fast_path", few([True, False], True))
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_scores_and_gradients_equal_those_of_transformers(architecture, fast_path):
    model, rows = tiny.make_model(architecture).train(), tiny.grouped_rows()
    batch = Batch.from_mapping({**rows, "temperature": torch.full((12,), 0.7)})

    scores = CausalPolicy(model, fast_path=fast_path).score(batch, ("logprobs", "entropy"))
    gradient = tiny.gradient_of(random_projection(scores.logprobs, scores.entropy), model)

    logprobs, entropy = tiny.score_one_by_one(model, rows, temperature=0.7)
    torch.testing.assert_close(scores.logprobs, logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.entropy, entropy, atol=1e-4, rtol=0)
    expected = tiny.gradient_of(random_projection(logprobs, entropy), model)
    tiny.assert_same_direction(gradient, expected)


@pytest.mark.parametrize("architecture", few(tiny.FAST_ARCHITECTURES, *TYPICAL))
def test_the_fast_path_computes_each_distinct_prefix_once(architecture, caplog):
    model, batch = tiny.make_model(architecture), Batch.from_mapping(tiny.grouped_rows())
    policy, embedded = CausalPolicy(model), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: embedded.append(ids[0]))

    policy.score(batch)

    prefixes = {tuple(row[: n + 1]) for row in batch.sequences() for n in range(len(row))}
    assert [ids.numel() for ids in embedded] == [len(prefixes)]
    assert "plain path" not in caplog.text


@pytest.mark.parametrize("initializer_range", [0.02, 0.2])
@pytest.mark.parametrize("architecture", tiny.FALLBACK_ARCHITECTURES)
def test_a_fallback_is_announced_once(architecture, initializer_range, caplog):
    policy = CausalPolicy(tiny.make_model(architecture, initializer_range=initializer_range))
    for scorer in (policy, policy, policy.frozen_copy()):
        scorer.score(Batch.from_mapping(tiny.grouped_rows()))
    assert caplog.text.count("takes the plain path") == 1


def test_length_dependent_rotary_frequencies_limit_the_fast_path():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    policy = CausalPolicy(tiny.make_model(rope_parameters=rope))
    assert policy.is_fast_for(128)
    assert not policy.is_fast_for(129)


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "llama", "bloom"])
def test_activation_checkpointing_recomputes_and_gives_the_same_gradient(architecture):
    model, rows = tiny.make_model(architecture).train(), tiny.grouped_rows()
    policy, calls = CausalPolicy(model, activation_checkpointing=True), []
    first_norm = next(m for name, m in model.named_modules() if ".0." in name and "Norm" in str(m))
    first_norm.register_forward_pre_hook(lambda *_: calls.append(1))

    gradient = tiny.gradient_of(policy.score(Batch.from_mapping(rows)).logprobs.sum(), model)

    assert len(calls) == 2
    expected = tiny.gradient_of(tiny.score_one_by_one(model, rows)[0].sum(), model)
    tiny.assert_same_direction(gradient, expected)


@pytest.mark.parametrize(
    ("budget", "setting", "num_runs"),
    [(15, None, 2), (16, None, 1), (15, False, 1), (16, True, 2)],
)
def test_a_pass_well_over_the_token_budget_is_checkpointed(budget, setting, num_runs):
    model, calls = tiny.make_model(), []
    input_ids = torch.arange(3, 23)[None]
    rows = {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "labels": input_ids.masked_fill(input_ids < 10, -100),
    }
    policy = CausalPolicy(model, activation_checkpointing=setting)
    algorithm = SFT(policy, max_tokens_per_microbatch=budget)
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(1))

    gradient = tiny.gradient_of(algorithm.compute_loss(rows)["loss"], model)

    assert len(calls) == num_runs
    tiny.assert_same_direction(gradient, tiny.gradient_of(model.eval()(**rows).loss, model))


@pytest.mark.parametrize(("length", "num_runs"), [(2560, 1), (2562, 2)])
def test_a_cpus_default_budget_lets_a_pass_of_twice_its_size_store_all(length, num_runs):
    model, calls = tiny.make_model(max_position_embeddings=4096, num_hidden_layers=1), []
    algorithm, input_ids = SFT(model), torch.full((1, length), 5)
    model.model.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(1))
    loss_mask = (torch.arange(length) > 0)[None]
    algorithm.compute_loss({"input_ids": input_ids, "loss_mask": loss_mask})["loss"].backward()
    assert len(calls) == num_runs


def test_the_model_is_left_as_it_was():
    model, rows = tiny.make_model("gpt2").train(), tiny.grouped_rows()
    attention = model.config._attn_implementation

    CausalPolicy(model, activation_checkpointing=True).score(Batch.from_mapping(rows))

    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert model.config._attn_implementation == attention
    expected = tiny.make_model("gpt2").eval()(rows["input_ids"]).logits
    assert torch.equal(model.eval()(rows["input_ids"]).logits, expected)


@pytest.mark.parametrize("fast_path", [True, False])
def test_bfloat16_stays_near_float32_and_keeps_float32_weights(fast_path):
    model, rows = tiny.make_model(initializer_range=0.05), tiny.grouped_rows()
    policy = CausalPolicy(model, compute_dtype=torch.bfloat16, fast_path=fast_path)

    logprobs = policy.score(Batch.from_mapping(rows)).logprobs

    expected = tiny.score_one_by_one(model, rows)[0]
    assert 0 < (logprobs - expected).abs().max() < 0.03
    gradients = [tiny.gradient_of(values.sum(), model) for values in (logprobs, expected)]
    assert gradients[0].dtype == torch.float32
    tiny.assert_same_direction(*gradients, tolerance=0.03)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("budget", [1, 30, 10_000])
def test_scoring_in_parts_changes_nothing(budget, fast_path):
    model, rows = tiny.make_model("gpt2"), tiny.grouped_rows()
    policy = CausalPolicy(model, fast_path=fast_path)
    logprobs = policy.score_in_parts(Batch.from_mapping(rows), budget).logprobs
    torch.testing.assert_close(logprobs, tiny.score_one_by_one(model, rows)[0], atol=1e-4, rtol=0)


def test_mixed_temperatures_are_refused():
    batch = Batch.from_mapping({**tiny.grouped_rows(), "temperature": torch.arange(1.0, 13)})
    with pytest.raises(InputError, match="one temperature"):
        CausalPolicy(tiny.make_model()).score(batch)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", few(tiny.FAST_ARCHITECTURES, "gpt2", "gemma2", "gpt_oss"))
def test_the_fast_path_on_a_gpu_equals_transformers_on_the_cpu(architecture):
    model, rows = tiny.make_model(architecture), tiny.grouped_rows()
    expected = tiny.score_one_by_one(model, rows)[0]
    expected_gradient = tiny.gradient_of(expected.sum(), model)

    policy = CausalPolicy(model.to(GPU))
    logprobs = policy.score(Batch.from_mapping(rows)).logprobs

    assert policy.obstacle is None
    torch.testing.assert_close(logprobs.cpu(), expected, atol=1e-4, rtol=0)
    tiny.assert_same_direction(tiny.gradient_of(logprobs.sum(), model).cpu(), expected_gradient)


def test_running_out_of_memory_in_the_probe_is_no_reason_for_the_plain_path():
    model, faults = tiny.make_model(), [RuntimeError("DefaultCPUAllocator: can't allocate memory")]

    def fail_once(*_):
        if faults:
            raise faults.pop()

    model.model.norm.register_forward_hook(fail_once)
    with pytest.raises(RuntimeError, match="allocate"):
        CausalPolicy(model)
