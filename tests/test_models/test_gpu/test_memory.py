"""Fitting a run into a card: the token budget, offloading, and the refusal at load."""

import gc
import json
from contextlib import contextmanager

import pytest
import torch

import thinkrl
from tests import tiny
from tests.devices import GPU, counting_syncs
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.policies.budget import Workload
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.utils.accelerator import accelerator_of

pytestmark = pytest.mark.gpu


@pytest.fixture
def card():
    # An earlier test's tensors would be freed in the middle of a measurement.
    gc.collect()
    return accelerator_of(torch.device(GPU))


@pytest.fixture
def shrink(card, monkeypatch):
    """Makes the card seem to have only so many bytes beyond what is allocated now."""

    def run(size):
        total = card.allocated_memory() + size
        monkeypatch.setattr(card, "total_memory", lambda: size)
        monkeypatch.setattr(card, "free_memory", lambda: total - card.allocated_memory())

    return run


@contextmanager
def measuring(card):
    before, peak = card.allocated_memory(), []
    card.reset_peak_memory()
    yield peak
    peak.append(card.peak_memory() - before)


def long_rows(length, count=1):
    ids = torch.randint(4, 40, (count, length), generator=torch.Generator().manual_seed(0))
    return dict(Batch.from_mapping({"input_ids": ids, "loss_mask": torch.ones_like(ids)}))


def size_of(model):
    return sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("fast_path", [True, False])
def test_offloaded_activations_leave_the_card_and_change_no_gradient(fast_path, card):
    model = tiny.make_model(num_hidden_layers=12, max_position_embeddings=256)
    rows, peaks = long_rows(256), []
    expected = tiny.gradient_of(tiny.score_one_by_one(model, rows)[0].sum(), model)
    policy = CausalPolicy(model.to(GPU), fast_path=fast_path)
    cost = policy.activation_bytes
    for room in (cost.stored, cost.checkpoints + cost.layer, cost.layer):
        policy.set_token_budget(256, 256 * room)
        before = card.allocated_memory()
        total = policy.score(Batch.from_mapping(rows)).logprobs.sum()
        peaks.append(card.allocated_memory() - before)
        tiny.assert_same_direction(tiny.gradient_of(total, model).cpu(), expected)
        del total

    plain, checkpointed, offloaded = peaks
    layer_inputs = 12 * 256 * model.config.hidden_size * 4
    assert checkpointed < plain / 4
    assert checkpointed - offloaded >= layer_inputs


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("granitemoehybrid", {"mamba_d_state": 64, "mamba_chunk_size": 128}),
        ("qwen3_5_text", {"linear_key_head_dim": 64, "linear_value_head_dim": 64}),
    ],
)
def test_the_estimate_of_activations_counts_a_recurrent_layers_scan(kind, sizes, fast_path, card):
    model = tiny.make_model(kind, max_position_embeddings=256, **sizes).to(GPU, torch.bfloat16)
    policy, batch = CausalPolicy(model, fast_path=fast_path), Batch.from_mapping(long_rows(256))
    policy.score(batch)

    before = card.allocated_memory()
    scores = policy.score(batch)
    stored = card.allocated_memory() - before

    assert scores.logprobs.requires_grad
    assert 0.8 < 256 * policy.activation_bytes.stored / stored < 1.25


def test_a_reference_waits_on_the_host_only_if_the_card_is_short_of_room(card, shrink):
    rows = tiny.grouped_rows() | {"rewards": (torch.arange(12) % 4 == 1).float()}

    def train(**options):
        model = tiny.make_model(intermediate_size=2048, initializer_range=0.05).to(GPU)
        before = card.allocated_memory()
        grpo = ALGORITHM_REGISTRY["grpo"](model, kl_coef=1.0, learning_rate=1e-3, **options)
        held = card.allocated_memory() - before
        metrics = [grpo.training_step(rows) for _ in range(2)][-1]
        return held / size_of(model), metrics, size_of(model)

    held, expected, size = train()
    # The weights, their gradients and two moments, and not quite another copy.
    shrink(int(4.9 * size))
    held_when_short, metrics, _ = train()

    assert held >= 1 > 0.01 > held_when_short
    assert metrics == pytest.approx(expected, rel=1e-4)
    assert metrics["kl"] > 0


def test_what_cannot_fit_is_refused_at_load_with_its_sizes(config, shrink, tmp_path):
    config["model"]["device"] = GPU
    shrink(3 * size_of(tiny.make_model()))
    with pytest.raises(thinkrl.InputError, match=r"needs at least .* optimiser's state.* plan"):
        thinkrl.train(config, progress=False)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(("bits", "size"), [(None, r"6\.\d"), (8, r"3\.\d"), (4, r"1\.5")])
def test_a_reward_model_that_loads_later_is_counted(bits, size, config, shrink, tmp_path):
    from transformers import AutoModelForSequenceClassification as Classifier

    folder = tiny.save_model(
        tmp_path / "rm", auto_class=Classifier, num_labels=1, intermediate_size=2**14
    )
    if bits:
        stored = json.loads((path := folder / "config.json").read_text())
        settings = {"quant_method": "bitsandbytes", f"load_in_{bits}bit": True}
        path.write_text(json.dumps(stored | {"quantization_config": settings}))
    config["model"]["device"] = GPU
    config["rewards"] = [{"name": "reward_model", "model": str(folder), "device": GPU}]
    shrink(2**20)
    with pytest.raises(thinkrl.InputError, match=f"{size} MiB for reward models"):
        thinkrl.train(config, progress=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_pass_of_the_default_size_stays_within_the_card(dtype, card, shrink):
    model = tiny.make_model(hidden_size=128, intermediate_size=512, max_position_embeddings=512)
    shrink(size := 96 * 2**20)
    with measuring(card) as peak:
        policy = CausalPolicy(model.to(GPU), compute_dtype=dtype)
        sft = ALGORITHM_REGISTRY["sft"](policy, workload=Workload(longest=128))
        sft.training_step(long_rows(128, sft.max_tokens_per_microbatch // 128))
    assert size / 4 < peak[0] < size


def test_the_host_waits_no_more_often_for_a_deeper_model_or_longer_rows():
    def syncs(layers, length, passes):
        model = tiny.make_model(num_hidden_layers=layers).to(GPU)
        policy = CausalPolicy(model, compute_dtype=torch.bfloat16)
        grpo = ALGORITHM_REGISTRY["grpo"](policy, kl_coef=0, max_tokens_per_microbatch=length)
        rows = long_rows(length, passes) | {"rewards": range(passes), "group_ids": [0] * passes}
        with counting_syncs() as counter:
            grpo.training_step(rows | {"rewards": list(rows["rewards"])})
            return counter.count()

    base = syncs(layers=1, length=8, passes=2)
    assert syncs(layers=4, length=64, passes=2) == base
    assert (syncs(layers=1, length=8, passes=6) - base) / 4 <= 30
