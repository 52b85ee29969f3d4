"""Shared prefixes for every kind of layer, and what the probe at load makes of each."""

import random
import sys

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from tests import tiny
from tests.devices import GPU
from tests.test_models.cases import few
from tests.test_models.test_packing import CPU, prefixes, sequence_lists
from tests.test_sampling.test_local import make_sampler
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.attention.layers import TokenMixing, TreeAttention
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.attention.tree_recurrence import TreeRecurrence
from thinkrl.sampling import LocalSampler, Request, SamplingParams

FAMILIES = [
    *("llama", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma3_text"),
    *("gemma4_text", "gpt_oss", "olmo3", "deepseek_v3", "granitemoehybrid", "lfm2"),
]
RECURRENT = ["qwen3_5_text", "granitemoehybrid", "lfm2"]


def deep_tree():
    """Rows that branch four times, after runs of one token and of many. One is another's start."""
    rng = random.Random(0)

    def run(count):
        return [rng.randrange(4, tiny.VOCAB_SIZE) for _ in range(count)]

    system = run(19)
    first, second = system + run(17), system + run(1)
    turn = first + run(21)
    branch = turn + run(2)
    leaves = [branch + run(1), branch + run(30), turn + run(3), first + run(5), second + run(18)]
    return [*leaves, second + run(2), turn, run(7)]


def as_rows(sequences):
    masks = [[0] + [1] * (len(row) - 1) for row in sequences]
    columns = {
        "input_ids": sequences,
        "attention_mask": [[1] * len(row) for row in sequences],
        "loss_mask": masks,
    }
    return {
        name: pad_sequence([*map(torch.tensor, lists)], batch_first=True)
        for name, lists in columns.items()
    }


def with_lora(model):
    targets = [
        n for n, m in model.named_modules() if type(m) is torch.nn.Linear and "head" not in n
    ]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def assert_scores_as_each_row_alone(policy, sequences):
    rows = as_rows(sequences)
    results = policy.score(Batch.from_mapping(rows)).logprobs
    results = results, tiny.score_one_by_one(policy.model, rows)[0]
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)
    tiny.assert_same_direction(*(tiny.gradient_of(r.sum(), policy.model) for r in results), 3e-4)


@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    "architecture", few(FAMILIES, "gemma4_text", "gpt_oss", "qwen3_5_text", "granitemoehybrid")
)
def test_a_deep_tree_scores_as_its_rows_do_in_transformers(architecture, lora, checkpointing):
    model = tiny.make_model(architecture, initializer_range=0.1)
    model = with_lora(model) if lora else model
    policy = CausalPolicy(model, activation_checkpointing=checkpointing)
    assert policy.obstacle is None
    assert_scores_as_each_row_alone(policy, deep_tree())


@pytest.mark.parametrize("architecture", few(FAMILIES, "llama", "deepseek_v3", *RECURRENT))
def test_no_linear_layer_sees_a_token_twice(architecture):
    model, sequences, counts = tiny.make_model(architecture), deep_tree(), {}
    policy = CausalPolicy(model)

    def count(layer, inputs, _):
        counts[layer] = counts.get(layer, 0) + inputs[0][..., 0].numel()

    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(count)
    policy.score(Batch.from_mapping(as_rows(sequences)))

    assert set(counts.values()) == {len(prefixes(sequences))}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "architecture", few(FAMILIES, "gemma4_text", "gpt_oss", "qwen3_5_text", "lfm2")
)
def test_greedy_output_after_a_deep_tree_of_prompts_is_that_of_transformers(architecture, lora):
    model = tiny.make_model(architecture).eval()
    model = with_lora(model).eval() if lora else model
    # Beyond 16 tokens, a windowed layer's slots are written for a second time.
    params = SamplingParams(max_new_tokens=20, temperature=0)
    prompts = deep_tree()[3:]
    sampler = make_sampler(model, stop_tokens=[], max_concurrent=3)

    traces = sampler.sample([Request(tuple(prompt), params) for prompt in prompts])

    for prompt, trace in zip(prompts[:: 1 + lora], traces[:: 1 + lora], strict=True):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": 20, "eos_token_id": None}
        expected = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        assert list(trace.token_ids) == expected[0].tolist()


@pytest.fixture(scope="module", params=RECURRENT)
def hybrid(request):
    return CausalPolicy(tiny.make_model(request.param))


@settings(max_examples=15)
@given(sequence_lists, st.sampled_from([2, 3, 99]))
def test_states_fork_rightly_in_any_tree(hybrid, sequences, min_shared):
    tree, model = PrefixTree.build(sequences, CPU), hybrid.model.eval()
    recurrence = TreeRecurrence(tree, min_shared=min_shared)
    mixing = TokenMixing(TreeAttention(tree, torch.float32), recurrence)

    packed = hybrid.hidden_states(tree.token_ids, tree.positions, mixing)

    actual = [packed[nodes[: len(row)]] for row, nodes in zip(sequences, tree.nodes, strict=True)]
    alone = [model.model(torch.tensor([row]), use_cache=False)[0][0] for row in sequences]
    results = torch.cat(actual), torch.cat(alone)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    tiny.assert_same_direction(*(tiny.gradient_of(r.sin().sum(), model) for r in results), 1e-3)


def test_a_shared_prompt_is_scanned_once(monkeypatch):
    model, scanned = tiny.make_model("qwen3_5_text"), []
    policy, source = CausalPolicy(model), sys.modules[type(model).__module__]
    # This is the function that transformers hands over to flash-linear-attention on a GPU.
    scan = source.torch_chunk_gated_delta_rule

    def logged(query, *args, **kwargs):
        scanned.append((*query.shape[:2], kwargs["initial_state"] is not None))
        assert kwargs["chunk_size"] == query.shape[1]
        return scan(query, *args, **kwargs)

    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", logged)
    policy.score(Batch.from_mapping(as_rows([[5] * 60 + [n] * 4 for n in range(6, 14)])))

    assert scanned == [(1, 60, False), (8, 4, True)]


def test_a_window_that_only_the_mask_knows_is_kept():
    sizes = {**tiny.ARCHITECTURES["qwen3_moe"], "shared_expert_intermediate_size": 16}
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}
    policy = CausalPolicy(tiny.make_model("qwen2_moe", **sizes, **window))
    assert policy.obstacle is None
    assert 20 in policy.mixing_layers.windows.values()
    assert_scores_as_each_row_alone(policy, deep_tree())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_catches_the_faintest_mixing_that_no_config_declares(dtype):
    model = tiny.make_model().to(dtype)

    def leak_previous_token(module, inputs, output):
        return output + 1e-9 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.layers[0].mlp.register_forward_hook(leak_previous_token)
    assert "mixes tokens outside" in CausalPolicy(model).obstacle


def test_the_probe_catches_positions_that_do_not_come_from_the_position_ids():
    model = tiny.make_model()
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, output: output + torch.arange(output.shape[1])[:, None]
    )
    assert "differ" in CausalPolicy(model).obstacle


_LLAMA4 = {**tiny.ARCHITECTURES["qwen3"], "intermediate_size_mlp": 16, "num_local_experts": 2}


@pytest.mark.parametrize(
    ("architecture", "sizes", "reason"),
    [
        ("mamba", {"initializer_range": 1e-4}, "cannot go on from a given state"),
        ("llama4_text", {**_LLAMA4, "attention_chunk_size": 30}, "attends in chunks"),
    ],
)
def test_what_a_short_probe_would_not_show_takes_the_plain_path(architecture, sizes, reason):
    assert reason in CausalPolicy(tiny.make_model(architecture, **sizes)).obstacle


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma2", *RECURRENT])
def test_bfloat16_stays_near_float32_in_training_and_in_sampling(architecture):
    # With every expert chosen, rounding cannot change the routing.
    experts = {"num_experts_per_tok": 4}
    model = tiny.make_model(architecture, initializer_range=0.05, **experts)
    policy = CausalPolicy(model, compute_dtype=torch.bfloat16)
    sampler = LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=[])
    requests = [Request(tuple(row), SamplingParams(max_new_tokens=4)) for row in deep_tree()]

    batch = Batch.from_traces(sampler.sample(requests))

    results = policy.score(batch).logprobs, tiny.score_one_by_one(model, batch)[0]
    assert policy.obstacle is None
    for logprobs in (results[0], batch["sampler_logprobs"]):
        assert 0 < (logprobs - results[1]).abs().max() < 0.05
    tiny.assert_same_direction(*(tiny.gradient_of(r.sum(), model) for r in results), 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", FAMILIES)
def test_on_a_gpu_each_family_samples_and_scores_as_on_the_cpu(architecture):
    model = tiny.make_model(architecture, initializer_range=0.05, num_experts_per_tok=4)
    policy = CausalPolicy(model.to(GPU), compute_dtype=torch.bfloat16)
    sampler = LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=[])
    requests = [Request(tuple(row), SamplingParams(max_new_tokens=20)) for row in deep_tree()]

    batch = Batch.from_traces(sampler.sample(requests))
    logprobs = policy.score(batch).logprobs.cpu()
    gradient = tiny.gradient_of(logprobs.sum(), model).cpu()

    assert policy.obstacle is None
    expected = tiny.score_one_by_one(model.cpu(), batch)[0]
    for actual in (logprobs, batch["sampler_logprobs"]):
        assert (actual - expected).abs().max() < 0.08
    exact = tiny.gradient_of(expected.sum(), model)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = tiny.score_one_by_one(model, batch)[0].sum()
    # bfloat16 costs transformers' own pass from 1% of the gradient in Llama to 13% in Gemma 4.
    noise = (tiny.gradient_of(rounded, model) - exact).norm() / exact.norm()
    tiny.assert_same_direction(gradient, exact, max(0.05, 2 * noise))
