import pytest
import torch

from tests import tiny
from tests.test_sampling.test_local import make_requests, make_sampler


def batch_sizes(model):
    """Return the rows of the passes for prompts of several lengths."""
    sampler, sizes = make_sampler(model, fast_path=False), []
    sampler.sample(make_requests(copies=1, max_new_tokens=1)[:1])
    model.lm_head.register_forward_hook(lambda _, hidden, __: sizes.append(len(hidden[0])))
    sampler.sample(make_requests(copies=1, max_new_tokens=1))
    return sizes


def test_rounding_that_differs_with_a_batchs_shape_is_not_taken_for_a_leak(caplog):
    model = tiny.make_model().to(torch.bfloat16)

    def as_another_kernel(_, inputs, output):
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        return output * (1 + 0.02 * noise).to(output.dtype)

    model.model.norm.register_forward_hook(as_another_kernel)
    model.lm_head.weight.data *= 8

    assert batch_sizes(model) == [6]
    assert "slower" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("axis", "largest", "cause"), [(0, 1, "affect each other"), (1, 2, "padding changes")]
)
def test_a_faint_leak_is_found_in_any_precision_and_reported(dtype, axis, largest, cause, caplog):
    model = tiny.make_model().to(dtype)
    model.model.embed_tokens.register_forward_hook(
        lambda _, __, output: output + 0.02 * output.mean(axis, keepdim=True)
    )
    assert max(batch_sizes(model)) == largest
    assert cause in caplog.text
