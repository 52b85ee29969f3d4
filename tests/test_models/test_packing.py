import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny
from thinkrl.data.batch import Batch
from thinkrl.models.attention.interface import AttentionOptions
from thinkrl.models.attention.layers import TreeAttention
from thinkrl.models.attention.masked import MaskedAttention
from thinkrl.models.attention.packing import PrefixTree, split_as_rectangles, split_as_trees
from thinkrl.models.attention.spans import SpanAttention
from thinkrl.models.kernels.head import LogitTransform, chunked_logprobs
from thinkrl.models.policies.causal import CausalPolicy

CPU = torch.device("cpu")
# Three token values make shared prefixes, duplicates and nested sequences common.
sequence_lists = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=14), min_size=1, max_size=7
)


def prefixes(sequences):
    return {tuple(row[: n + 1]) for row in sequences for n in range(len(row))}


@given(sequence_lists)
def test_a_tree_has_one_node_per_prefix_and_spells_every_sequence(sequences):
    tree = PrefixTree.build(sequences, CPU)
    assert len(tree.token_ids) == len(prefixes(sequences))
    for row, nodes in zip(sequences, tree.nodes, strict=True):
        assert tree.token_ids[nodes[: len(row)]].tolist() == row
        assert tree.positions[nodes[: len(row)]].tolist() == list(range(len(row)))


@given(sequence_lists)
def test_a_subtree_holds_exactly_the_prefixes_that_go_on_from_its_root(sequences):
    tree = PrefixTree.build(sequences, CPU)
    prefix_at = {
        node: tuple(row[: n + 1])
        for row, nodes in zip(sequences, tree.nodes.tolist(), strict=True)
        for n, node in enumerate(nodes[: len(row)])
    }
    for root, end in enumerate(tree.subtree_ends.tolist()):
        start = prefix_at[root]
        below = [node for node, prefix in prefix_at.items() if prefix[: len(start)] == start]
        assert sorted(below) == list(range(root, end))


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(num_hidden_layers=1)


@settings(max_examples=20)
@given(sequence_lists, st.randoms(use_true_random=False))
def test_packed_rows_score_as_they_do_alone_whatever_is_trained(model, sequences, rng):
    # Two starts, so that rows have trained tokens and some share nothing.
    sequences = [[rng.choice([5, 6]), *row] for row in sequences]
    columns = {
        "input_ids": sequences,
        "attention_mask": [[1] * len(row) for row in sequences],
        "loss_mask": [[0, *(rng.randint(0, 1) for _ in row[2:]), 1] for row in sequences],
    }
    rows = {
        name: pad_sequence([*map(torch.tensor, lists)], batch_first=True)
        for name, lists in columns.items()
    }
    policy = CausalPolicy(model)
    assert policy.is_fast_for(15)
    results = policy.score(Batch.from_mapping(rows)).logprobs, tiny.score_one_by_one(model, rows)[0]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    tiny.assert_same_direction(*(tiny.gradient_of(result.sum(), model) for result in results))


def random_states(tree):
    """Queries, keys and values with grouped heads, and sinks."""
    torch.manual_seed(0)
    shapes = [*((1, heads, len(tree.token_ids), 4) for heads in (4, 2, 2)), (4,)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_attends_as_each_row_alone(attention, tree, sequences, window, softcap, has_sinks):
    *states, sinks = inputs = random_states(tree)
    options = AttentionOptions(0.5, window, softcap, sinks if has_sinks else None)
    packed = attention(*states, options)[0]

    actual, expected = [], []
    for row, nodes in zip(sequences, tree.nodes, strict=True):
        query, key, value = (state[0][:, nodes[: len(row)]] for state in states)
        scores = 0.5 * query @ key.repeat_interleave(2, 0).mT
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        visible = torch.ones(len(row), len(row)).tril().triu(1 - (window or len(row))).bool()
        scores = scores.masked_fill(~visible, -torch.inf)
        if has_sinks:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(row), 1)], dim=2)
        weights = scores.softmax(-1)[..., : len(row)]
        expected.append((weights @ value.repeat_interleave(2, 0)).transpose(0, 1))
        actual.append(packed[nodes[: len(row)]])
    results = [torch.cat(outputs) for outputs in (actual, expected)]
    torch.testing.assert_close(*results)
    inputs = inputs if has_sinks else states
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), inputs) for r in results))


block_sizes = st.sampled_from([1, 3, 256])
windows = st.sampled_from([None, 1, 2, 5])
softcaps = st.sampled_from([None, 0.7])


@given(sequence_lists, block_sizes, windows, softcaps, st.booleans())
def test_masked_blocks_equal_attention_over_each_sequence(sequences, size, window, cap, has_sinks):
    tree = PrefixTree.build(sequences, CPU)
    attention = MaskedAttention(tree, size, window=window)
    assert_attends_as_each_row_alone(attention, tree, sequences, window, cap, has_sinks)


@given(sequence_lists, block_sizes, st.booleans())
def test_spans_equal_attention_over_each_sequence(sequences, size, has_sinks):
    tree = PrefixTree.build(sequences, CPU)
    attention = SpanAttention(tree, size)
    assert_attends_as_each_row_alone(attention, tree, sequences, None, None, has_sinks)


def test_the_work_of_a_windowed_layer_is_linear_in_the_length():
    def flops(length):
        tree = PrefixTree.build([[0] * length + [1], [0] * length + [2]], CPU)
        # With a cap, the matmuls are ones that torch counts.
        with FlopCounterMode(display=False) as counter:
            TreeAttention(tree, torch.float32)(*random_states(tree)[:3], AttentionOptions(1, 8, 5))
        return counter.get_total_flops()

    assert 0 < flops(4000) <= 4.3 * flops(1000)


def saved_elements(function):
    """Return the size of each distinct tensor that autograd stores while `function` runs."""
    sizes = {}

    def record(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        result = function()
    del result
    return list(sizes.values())


@pytest.mark.parametrize("kind", [MaskedAttention, SpanAttention])
def test_what_tree_attention_stores_is_linear_in_the_length(kind):
    def stored(length):
        tree = PrefixTree.build([[0] * length], CPU)
        states = [torch.randn(1, 1, length, 4, requires_grad=True) for _ in range(3)]
        return sum(saved_elements(lambda: kind(tree, 4)(*states, AttentionOptions(1.0))))

    assert stored(400) <= 4 * stored(100)


@given(sequence_lists, st.integers(1, 40), st.sampled_from([1, 2]))
def test_splits_cover_every_unit_and_keep_the_budget(sequences, budget, unit_size):
    units = [sequences[i : i + unit_size] for i in range(0, len(sequences), unit_size)]
    costs = {
        split_as_trees: lambda rows: len(prefixes(rows)),
        split_as_rectangles: lambda rows: len(rows) * max(map(len, rows)),
    }
    for split, cost in costs.items():
        groups = split(units, budget)
        assert sorted(index for group in groups for index in group) == list(range(len(units)))
        for group in groups:
            first, rows = units[group[0]], [row for i in group for row in units[i]]
            # Answers to a prompt that takes over half of the budget may add a quarter of it.
            starts = [tuple(units[i][0][: budget // 2 + 1]) for i in group]
            shares_most = split is split_as_trees and len(set(starts)) < len(starts)
            allowance = budget // 4 if shares_most else 0
            assert cost(rows) <= max(budget, cost(first) + allowance)


def test_a_shared_prompt_counts_once_against_the_budget():
    units = [[[7] * 100 + [answer]] for answer in range(8)]
    assert split_as_trees(units, 108) == [list(range(8))]


@pytest.mark.parametrize(
    ("transform", "to_logits"),
    [
        (LogitTransform(), lambda z: z),
        (LogitTransform(scale=0.3), lambda z: 0.3 * z),
        (LogitTransform(scale=2, softcap=3, vocab_size=50), lambda z: 3 * (z[:, :50] / 1.5).tanh()),
    ],
)
@pytest.mark.parametrize("chunk_size", [1, 70, 10_000])
def test_the_chunked_head_equals_a_whole_softmax(chunk_size, transform, to_logits):
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 53).double()
    hidden = (torch.randn(10, 8, dtype=torch.float64) * 5).requires_grad_()
    targets, factors = (
        torch.tensor([0, (transform.vocab_size or 53) - 1, *range(8)]),
        torch.randn(2, 10),
    )

    actual = chunked_logprobs(
        hidden, head, targets, 0.6, transform=transform, with_entropy=True, chunk_size=chunk_size
    )

    distribution = torch.distributions.Categorical(logits=to_logits(head(hidden)) / 0.6)
    results = [
        torch.stack(actual),
        torch.stack([distribution.log_prob(targets), distribution.entropy()]),
    ]
    torch.testing.assert_close(*results)
    inputs = [hidden, head.weight, head.bias]
    torch.testing.assert_close(*(torch.autograd.grad((r * factors).sum(), inputs) for r in results))


def test_the_chunked_head_stores_no_logits():
    head, hidden = torch.nn.Linear(2, tiny.VOCAB_SIZE), torch.randn(100, 2)
    sizes = saved_elements(lambda: chunked_logprobs(hidden, head, torch.zeros(100).long()))
    assert max(sizes) == hidden.numel()


@pytest.mark.parametrize("autocast_in", ["forward", "backward"])
def test_the_head_has_the_gradient_of_its_own_logits_under_a_callers_autocast(autocast_in):
    torch.manual_seed(0)
    hidden, head = 30 * torch.randn(6, 16), torch.nn.Linear(16, 50)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast_in == "forward"):
        logits = head(hidden).float()
        targets = logits.argmax(1)
        logprobs, _ = chunked_logprobs(hidden, head, targets)
    expected = (torch.eye(50)[targets] - logits.softmax(1)).sum(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast_in == "backward"):
        logprobs.sum().backward()
    torch.testing.assert_close(head.bias.grad, expected, atol=5e-3, rtol=0)
