"""Heads of every kind give the model's own log-probs, and never hold all the logits."""

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import tiny
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.kernels import head, logprobs

VOCAB_SIZE = 1009


def make(architecture="llama", **changes):
    return tiny.make_model(architecture, vocab_size=VOCAB_SIZE, **changes)


def changing_logits(change):
    model = make()

    def hook(_, __, output):
        output.logits = change(output.logits)

    model.register_forward_hook(hook)
    return model


def with_adapted_head():
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_dropout=0.5)
    return peft.get_peft_model(make("gemma2", tie_word_embeddings=False), config)


def with_scaled_input():
    sizes = {**tiny.ARCHITECTURES["deepseek_v3"], "dim_model_base": 8}
    return make("minicpm3", **sizes)


# Each head, and whether its model takes the fast path.
HEADS = {
    "linear": (make, True),
    "capped": (lambda: make("gemma2"), True),
    "scaled": (lambda: make("granitemoehybrid"), True),
    "scaled input": (with_scaled_input, True),
    "trimmed": (lambda: changing_logits(lambda z: z[..., :900]), True),
    "adapted": (with_adapted_head, True),
    "bent": (lambda: changing_logits(torch.asinh), False),
    "plain only": (lambda: make("bloom"), False),
}


class LargestLogits(TorchDispatchMode):
    """Notes the most tokens in any tensor that is as wide as the vocabulary."""

    num_tokens = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (VOCAB_SIZE,):
                self.num_tokens = max(self.num_tokens, tensor.numel() // VOCAB_SIZE)
        return result


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("kind", HEADS)
def test_scores_equal_the_models_own_and_come_in_chunks(kind, fast_path, monkeypatch):
    for module in (head, logprobs):
        monkeypatch.setattr(module, "_CPU_CHUNK", 20 * VOCAB_SIZE)
    build, is_fast = HEADS[kind]
    model, rows = build().train(), tiny.grouped_rows()
    batch = Batch.from_mapping({**rows, "temperature": torch.full((12,), 0.7)})
    policy = CausalPolicy(model, fast_path=fast_path)

    with LargestLogits() as largest:
        scores = policy.score(batch, ("logprobs", "entropy"))
        gradient = tiny.gradient_of((scores.logprobs + scores.entropy).sum(), model)

    assert (policy.obstacle is None) == (fast_path and is_fast)
    # The head's transposed weight has as many rows as the model is wide.
    assert largest.num_tokens <= model.config.hidden_size < rows["loss_mask"].sum()
    expected = tiny.score_one_by_one(model, rows, temperature=0.7)
    torch.testing.assert_close((scores.logprobs, scores.entropy), expected, atol=1e-4, rtol=0)
    tiny.assert_same_direction(gradient, tiny.gradient_of(sum(expected).sum(), model))


def test_ranks_in_lockstep_run_the_model_once_whatever_its_head(monkeypatch):
    monkeypatch.setattr(logprobs, "_CPU_CHUNK", 20 * VOCAB_SIZE)
    model, rows, passes = changing_logits(torch.asinh), tiny.grouped_rows(), []
    policy = CausalPolicy(model)
    policy.set_token_budget(64, most=lambda own: own)

    with model.model.register_forward_hook(lambda *_: passes.append(1)):
        actual = policy.score(Batch.from_mapping(rows)).logprobs
        actual.sum().backward()

    assert len(passes) == 1
    torch.testing.assert_close(actual, tiny.score_one_by_one(model, rows)[0], atol=1e-4, rtol=0)


def test_a_high_cap_is_found_in_half_precision_and_with_tiny_logits():
    model = make("gemma2", final_logit_softcapping=30.0, initializer_range=1e-4)
    policy = CausalPolicy(model.to(torch.bfloat16))
    hidden = 1e10 * model.lm_head.weight[:1]
    assert policy.logits(hidden).max().item() == pytest.approx(30)


def test_a_model_that_never_calls_its_head_is_scored_from_its_logits():
    model, rows = make("qwen2"), tiny.grouped_rows()
    unused = torch.nn.Linear(32, VOCAB_SIZE)
    model.get_output_embeddings = lambda: unused
    actual = CausalPolicy(model).score(Batch.from_mapping(rows)).logprobs
    torch.testing.assert_close(actual, tiny.score_one_by_one(model, rows)[0], atol=1e-4, rtol=0)
