"""The KV cache: its size, its budget, and its reuse from one call to the next."""

import random
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.test_models.cases import few
from tests.test_models.test_gpu.test_decoding import passes, set_interval  # noqa: F401
from tests.test_sampling.test_local import make_sampler
from thinkrl import ThinkRLError
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.sampling import LocalSampler, Request, SamplingParams

# Sinks with a window, shared keys, and a recurrent state.
KINDS = few(tiny.FAST_ARCHITECTURES, "llama", "gpt_oss", "gemma4_text", "qwen3_5_text")
# The tiny Llama has 2 layers, with keys and values of 2 heads of 8 float32 numbers.
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4


def make_model(architecture="llama", **changes):
    return tiny.make_model(architecture, max_position_embeddings=4096, **changes).eval()


def tokens(count, seed=0):
    return tuple(random.Random(seed).choices(range(4, 40), k=count))


def ask(prompt, count, seed=0):
    return Request(prompt, SamplingParams(max_new_tokens=count), seed)


def assert_as_transformers(model, traces):
    batch = Batch.from_traces(traces)
    with torch.no_grad():
        expected = tiny.score_one_by_one(model, batch)[0]
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=3e-4, rtol=0)


def count_tokens(model):
    """Return a list that gets the number of tokens in each pass."""
    counts = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.append(ids[0].numel())
    )
    return counts


class CacheMemory:
    """Follows the bytes of the tensors from `new_empty`, which is how the cache is allocated."""

    live = peak = largest = 0

    def __enter__(self):
        allocate = torch.Tensor.new_empty

        def new_empty(*args, **kwargs):
            if (tensor := allocate(*args, **kwargs)).ndim > 2:
                self.live += (size := tensor.nbytes)
                self.peak, self.largest = max(self.peak, self.live), max(self.largest, size)
                weakref.finalize(tensor.untyped_storage(), self.free, size)
            return tensor

        torch.Tensor.new_empty = new_empty
        return self

    def __exit__(self, *_):
        del torch.Tensor.new_empty

    def free(self, size):
        self.live -= size


def cache_bytes(sampler, requests):
    with CacheMemory() as memory:
        sampler.sample(requests)
    return memory.live


def test_memory_follows_the_tokens_that_exist():
    sampler = make_sampler(make_model(), stop_tokens=range(20))
    requests = [ask(tokens(1000), 3000)] + [ask(tokens(9, n), 3000, n) for n in range(1, 40)]
    # Padded to the longest prompt, it would be 40,000 tokens, and 160,000 with the limit.
    assert 1000 * TOKEN_BYTES < cache_bytes(sampler, requests) < 7000 * TOKEN_BYTES


def test_a_group_holds_its_prompt_once_and_a_long_completion_costs_only_its_own_tokens():
    sampler = make_sampler(make_model(), stop_tokens=[])
    requests = [ask(tokens(640), 2 if seed else 150, seed) for seed in range(16)]
    assert cache_bytes(sampler, requests) < 2500 * TOKEN_BYTES


def test_a_windowed_layers_cache_does_not_grow_beyond_its_window():
    sizes = [
        cache_bytes(make_sampler(make_model("mistral"), stop_tokens=[]), [ask(tokens(5), count)])
        for count in (40, 110)
    ]
    assert sizes[0] == sizes[1] > 0


def test_keys_that_layers_share_are_stored_once():
    shared, apart = (
        cache_bytes(make_sampler(make_model("gemma4_text", num_kv_shared_layers=n)), [ask((5,), 2)])
        for n in (2, 0)
    )
    assert 2 * shared == apart > 0


def converse(sampler, num_turns, rewrite=lambda trace: trace.token_ids):
    """Four episodes, of which two share their first prompt. Return all the turns."""
    prompts, turns = [tokens(70), tokens(70), tokens(70)[:40] + tokens(3, 1), tokens(2, 2)], []
    for turn in range(num_turns):
        traces = sampler.sample([ask(p, 9, 4 * turn + row) for row, p in enumerate(prompts)])
        prompts = [rewrite(t) + tokens(1 + 7 * row, turn) for row, t in enumerate(traces)]
        turns += traces
    return turns


def num_distinct(traces):
    return len({t.token_ids[:end] for t in traces for end in range(1, len(t.token_ids))})


@pytest.mark.parametrize("architecture", KINDS)
def test_a_later_turn_computes_only_its_new_tokens(architecture):
    model = make_model(architecture)
    sampler, counts = make_sampler(model), count_tokens(model)

    turns = converse(sampler, 3)

    # Each twin draws its own tokens, which may be the same.
    assert 0 <= sum(counts[1:]) - num_distinct(turns) <= 2
    assert_as_transformers(model, turns)


@pytest.mark.parametrize("architecture", few(["gemma3_text", "qwen3_5_text", "lfm2"], "lfm2"))
def test_a_template_that_rewrites_each_turn_costs_a_constant_factor(architecture):
    model = make_model(architecture)
    sampler, counts = make_sampler(model, max_tokens=50), count_tokens(model)

    turns = converse(sampler, 8, lambda t: t.token_ids[: t.loss_mask.index(True) - 1] + tokens(20))

    assert sum(counts) < 2 * num_distinct(turns)
    assert_as_transformers(model, turns[-4:])


@pytest.mark.parametrize("architecture", ["gpt_oss", "granitemoehybrid"])
def test_tokens_drawn_after_a_rows_end_do_not_reach_its_next_turn(
    architecture,
    passes,  # noqa: F811
    set_interval,  # noqa: F811
):
    set_interval(4)
    model = make_model(architecture)
    turns = converse(make_sampler(model, stop_tokens=range(12)), 3)
    assert "stop_token" in {turn.finish_reason for turn in turns}
    assert_as_transformers(model, turns)


@pytest.mark.parametrize("architecture", few(tiny.FAST_ARCHITECTURES, "llama", "lfm2"))
def test_in_a_full_cache_rows_wait_or_are_computed_again_and_nothing_changes(architecture):
    model = make_model(architecture)
    requests = [ask(tokens(5 + 20 * (seed // 2), seed // 2), 70, seed) for seed in range(5)]
    roomy, counts = make_sampler(model, stop_tokens=[]), count_tokens(model)
    with CacheMemory() as memory:
        expected = roomy.sample(requests)
    budget, num_tokens = memory.live * 0.45, sum(counts)
    sampler = make_sampler(model, stop_tokens=[], max_cache_gb=budget / 2**30)

    with CacheMemory() as memory:
        traces = sampler.sample(requests)

    assert memory.peak <= budget + memory.largest
    assert [trace.token_ids for trace in traces] == [trace.token_ids for trace in expected]
    assert sum(counts) > 2 * num_tokens
    assert_as_transformers(model, traces)


def test_evicted_turns_are_computed_again():
    model = make_model()
    sampler = make_sampler(model, max_cache_gb=256 * TOKEN_BYTES / 2**30)
    counts = count_tokens(model)
    turns = converse(sampler, 3)
    assert sum(counts) > num_distinct(turns) + 32
    assert_as_transformers(model, turns)


@pytest.mark.parametrize("too_long", [ask(tokens(200), 1), ask(tokens(5), 200)])
def test_a_request_that_can_never_fit_is_told_why(too_long):
    sampler = make_sampler(make_model(), stop_tokens=[], max_cache_gb=96 * TOKEN_BYTES / 2**30)
    with pytest.raises(ThinkRLError, match=r"cannot hold even one .* rollout\.max_cache_gb"):
        sampler.sample([ask(tokens(5), 3), too_long])
    assert len(sampler.sample([ask(tokens(5), 3)])[0].completion_ids) == 3


def test_the_plain_path_chooses_its_batches_within_the_budget():
    model, rows = make_model(), []
    sampler = make_sampler(
        model, fast_path=False, stop_tokens=range(40), max_cache_gb=3500 * TOKEN_BYTES / 2**30
    )
    model.lm_head.register_forward_hook(lambda _, hidden, __: rows.append(len(hidden[0])))
    sampler.sample([ask(tokens(5), 1000, seed) for seed in range(7)])
    assert max(rows) == 3


def test_the_plain_path_batches_different_limits_as_far_as_the_context_allows():
    model, rows = tiny.make_model(max_position_embeddings=32).eval(), []
    sampler = make_sampler(model, fast_path=False, stop_tokens=())
    sampler.sample([ask(tokens(5), 1), ask(tokens(6), 1)])
    model.lm_head.register_forward_hook(lambda _, hidden, __: rows.append(len(hidden[0])))
    requests = [ask(tokens(5), limit, limit) for limit in (2, 3, 4)] + [ask(tokens(30), 2)]

    traces = sampler.sample(requests)

    assert rows == [3] * 4 + [1] * 2
    assert [len(trace.completion_ids) for trace in traces] == [2, 3, 4, 2]
    assert_as_transformers(model, traces)


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def swap_heads(model):
    weight = model.get_base_model().model.layers[0].self_attn.k_proj.weight.data
    weight.copy_(weight.roll(8, 0))


CHANGES = {
    "fused optimiser": fused_step,
    "data": lambda model: model.get_input_embeddings().weight.data[tokens(1)[0]].neg_(),
    "same numbers": swap_heads,
    "adapter off": lambda model: model.base_model.disable_adapter_layers(),
    "other adapter": lambda model: model.set_adapter("other"),
    "scale": lambda model: model.get_base_model().model.layers[0].self_attn.v_proj.scale_layer(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_of_the_model_leaves_a_stale_cache(change):
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = get_peft_model(make_model(), config).eval()
    model.add_adapter("other", config)
    sampler, counts = make_sampler(model), count_tokens(model)
    for _ in range(2):
        sampler.sample([ask(tokens(40), 1)])
    assert sum(counts[1:]) == 40

    CHANGES[change](model)

    assert_as_transformers(model, sampler.sample([ask(tokens(40), 3)]))


def test_the_cache_is_freed_before_a_pass_with_gradients():
    policy = CausalPolicy(make_model())
    sampler = LocalSampler(policy, tiny.make_tokenizer())
    with CacheMemory() as memory:
        batch = Batch.from_traces(sampler.sample([ask(tokens(40), 2)]))
    assert memory.live > 0
    policy.score(batch)
    assert memory.live == 0


@pytest.mark.parametrize("architecture", few(["llama", "gemma3_text", "lfm2"], "lfm2"))
def test_a_rehearsal_takes_the_memory_of_the_real_step_in_a_few_passes(architecture):
    model = make_model(architecture)
    sampler = make_sampler(model, stop_tokens=[])
    requests = [ask(tokens(70, seed // 3), 60, seed) for seed in range(12)]
    with CacheMemory() as real, sampler.keeping_cache(is_reused=False):
        sampler.sample(requests)
    counts = count_tokens(model)

    with CacheMemory() as rehearsed:
        assert sampler.rehearse(ask(tokens(70), 60), 4, 3) == 12

    assert rehearsed.peak == pytest.approx(real.peak, rel=0.15)
    assert (rehearsed.live, len(counts)) == (0, 3)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_rehearsal_counts_the_completions_that_fit(fast_path):
    size = 3500 * TOKEN_BYTES / 2**30
    sampler = make_sampler(make_model(), fast_path=fast_path, max_cache_gb=size)
    assert sampler.rehearse(ask(tokens(10), 1000), 4, 2) == 3
