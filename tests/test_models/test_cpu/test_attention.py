"""The C kernels for attention, against each row's own softmax in float64."""

import random

import pytest
import torch

from tests import tiny
from tests.test_models.cases import few
from tests.test_models.test_gpu.helpers import assert_scores_as_transformers
from tests.test_sampling.test_cache import ask, assert_as_transformers, make_model, tokens
from tests.test_sampling.test_local import make_sampler
from thinkrl.models import CausalPolicy
from thinkrl.models.attention.cpu_flash import CpuFlashAttention
from thinkrl.models.attention.interface import AttentionOptions
from thinkrl.models.attention.packing import PrefixTree

pytestmark = pytest.mark.usefixtures("c_kernels")
CPU = torch.device("cpu")


def branching_rows(rng):
    """Each row leaves an earlier one at any place. Some are longer than the kernel's blocks."""
    rows = [[]]
    for _ in range(rng.randint(1, 6)):
        start = rng.choice(rows)[: rng.randint(0, 150)]
        rows.append(start + rng.choices(range(9), k=rng.choice([1, 2, 31, 70, 130])))
    return rows[1:]


def attend_alone(query, key, value, sinks, window):
    """`[H, T, D]` from one row's `[H or Hkv, T, D]`."""
    length, group = query.shape[1], len(query) // len(key)
    scores = 0.3 * query @ key.repeat_interleave(group, 0).mT
    visible = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, length, 1)], dim=2)
    return scores.softmax(-1)[..., :length] @ value.repeat_interleave(group, 0)


@pytest.mark.parametrize("seed", range(40))
def test_tree_attention_equals_attention_over_each_row(seed, threads):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    threads(rng.choice([1, 2, 3]))
    rows, window = branching_rows(rng), rng.choice([None, None, 1, 7, 64, 100])
    tree, size = PrefixTree.build(rows, CPU), rng.choice([32, 64, 96])
    heads, key_heads = rng.choice([(1, 1), (4, 4), (9, 3), (5, 1), (40, 1)])
    shapes = [(1, count, len(tree.token_ids), size) for count in (heads, key_heads, key_heads)]
    inputs = [torch.randn(shape).requires_grad_() for shape in [*shapes, heads][: 3 + seed % 2]]
    *states, sinks = [*inputs, None][:4]

    packed = CpuFlashAttention(tree)(*states, AttentionOptions(0.3, window, None, sinks))[0]

    paths = [nodes[: len(row)] for row, nodes in zip(rows, tree.nodes, strict=True)]
    alone = [attend_alone(*(s[0][:, p].double() for s in states), sinks, window) for p in paths]
    results = packed[torch.cat(paths)], torch.cat(alone, 1).transpose(0, 1).float()
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)
    direction = torch.randn_like(results[0])
    gradients = (torch.autograd.grad(result, inputs, direction) for result in results)
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-4)


def test_tree_attention_passes_on_a_nan_and_survives_huge_scores():
    attention, options = CpuFlashAttention(PrefixTree.build([[0, 1, 2]], CPU)), AttentionOptions(1)
    states = torch.eye(3, 32)[None, None]
    torch.testing.assert_close(
        attention(1e6 * states, states, states, options)[0, :, 0], states[0, 0]
    )
    assert attention(states * torch.nan, states, states, options).isnan().all()


def test_states_of_another_length_never_reach_the_kernel():
    attention, states = CpuFlashAttention(PrefixTree.build([[0, 1]], CPU)), torch.ones(1, 1, 3, 32)
    with pytest.raises(ValueError, match="not those of the tree"):
        attention(states, states, states, AttentionOptions(1))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    "architecture", few(["llama", "qwen3", "gemma3_text", "gpt_oss", "qwen3_5_text"], "gpt_oss")
)
def test_a_model_with_real_head_sizes_scores_as_in_transformers(
    architecture, checkpointing, kernels_called
):
    model = tiny.make_model(architecture, head_dim=32)
    assert_scores_as_transformers(CausalPolicy(model, activation_checkpointing=checkpointing))
    assert {"tree_attention", "tree_attention_backward"} <= kernels_called


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"head_dim": 64}),
        ("gemma2", {"head_dim": 74, "sliding_window": 40}),
        ("gpt_oss", {"head_dim": 96, "sliding_window": 33}),
    ],
)
def test_decoding_over_many_pages_gives_the_logprobs_of_transformers(
    architecture, changes, kernels_called, threads
):
    threads(2)
    model = make_model(architecture, **changes)
    requests = [ask(tokens(length), 40, seed) for seed, length in enumerate([1, 70, 70, 131])]
    assert_as_transformers(model, make_sampler(model, stop_tokens=[]).sample(requests))
    assert "paged_attention" in kernels_called
