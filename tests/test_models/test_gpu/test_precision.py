import pytest
import torch

from tests import tiny
from tests.devices import GPU, on_each_device
from tests.test_models.test_gpu.helpers import in_each_half_precision
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.kernels.head import LinearHead, LogitTransform, Slicing, chunked_logprobs
from thinkrl.registry.algorithms import ALGORITHM_REGISTRY
from thinkrl.sampling import LocalSampler, Request, SamplingParams


@on_each_device
@pytest.mark.parametrize("fast_path", [True, False])
def test_float16_under_a_scaled_loss_stays_near_float32(fast_path, device):
    model, rows = tiny.make_model(initializer_range=0.05), tiny.grouped_rows()
    expected = tiny.score_one_by_one(model, rows)[0]
    # A token's weight in a large batch. Unscaled, its gradients would vanish in float16.
    weight, scale = 2**-22, 2**20
    expected_gradient = tiny.gradient_of(expected.sum() * weight, model)
    policy = CausalPolicy(model.to(device), compute_dtype=torch.float16, fast_path=fast_path)

    logprobs = policy.score(Batch.from_mapping(rows)).logprobs.cpu()
    gradient = tiny.gradient_of(logprobs.sum() * weight * scale, model).cpu() / scale

    assert 0 < (logprobs - expected).abs().max() < 0.004
    assert gradient.dtype == torch.float32
    tiny.assert_same_direction(gradient, expected_gradient, tolerance=0.004)


@on_each_device
def test_too_large_a_loss_scale_shows_in_every_gradient_of_the_head(device):
    head = torch.nn.Linear(8, 53, device=device)
    hidden = torch.randn(10, 8, device=device, requires_grad=True)
    logprobs, _ = chunked_logprobs(hidden.half(), head, torch.arange(10, device=device))
    gradients = torch.autograd.grad(logprobs.sum() * 2**20, [hidden, head.weight, head.bias])
    assert not any(gradient.isfinite().all() for gradient in gradients)


@on_each_device
@in_each_half_precision
def test_steps_in_half_precision_train_float32_weights(dtype, device):
    model, rows = tiny.make_model(initializer_range=0.05), tiny.grouped_rows()
    rows["rewards"] = (torch.arange(12) % 4 == 1).float()

    def lead_of_rewarded_rows():
        means = tiny.score_one_by_one(model.cpu(), rows)[0].sum(1) / rows["loss_mask"].sum(1)
        return means[rows["rewards"] == 1].mean() - means[rows["rewards"] == 0].mean()

    before = lead_of_rewarded_rows()
    policy = CausalPolicy(model.to(device), compute_dtype=dtype)
    algorithm = ALGORITHM_REGISTRY["grpo"](policy, learning_rate=3e-3, kl_coef=0.0)

    for _ in range(8):
        algorithm.training_step(rows)

    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert lead_of_rewarded_rows() > before + 0.3


@on_each_device
@pytest.mark.parametrize("key_bias", [0.0, 3000.0])
def test_sampling_in_float16_stays_near_float32_though_scores_overflow(key_bias, device):
    model = tiny.make_model("phi", initializer_range=0.05)
    attention = model.model.layers[0].self_attn
    # Phi does not rotate a head's last dimensions. So this adds 0.35 * 100 * key_bias to every
    # score, which a softmax ignores, and which is beyond float16.
    for projection, bias in ((attention.q_proj, 100.0), (attention.k_proj, key_bias)):
        projection.weight.data[7::8], projection.bias.data[7::8] = 0.0, bias
    policy = CausalPolicy(model.to(device), compute_dtype=torch.float16)
    # The probe compares in float32, which is itself coarse at such scores.
    policy.obstacle = None
    requests = [Request((5, 6, 7), SamplingParams(max_new_tokens=10), seed) for seed in range(4)]

    batch = Batch.from_traces(LocalSampler(policy, tiny.make_tokenizer()).sample(requests))

    attention.k_proj.bias.data[7::8] = 0.0
    expected = tiny.score_one_by_one(model.cpu(), batch)[0]
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=0.01, rtol=0)


@pytest.mark.gpu
def test_the_heads_slices_start_at_aligned_rows():
    head = LinearHead(torch.zeros(1000, 8, device=GPU), None, LogitTransform())
    hidden = torch.zeros(7, 8, device=GPU)
    slicing, weight, _ = Slicing.of(hidden, head, chunk_size=7 * 333)
    assert [span.start for span, *_ in slicing.slices(hidden, weight, None)] == [0, 320, 640, 960]
