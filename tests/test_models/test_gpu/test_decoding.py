"""The decode loop that reads its tokens only every few steps, as it does on a GPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.devices import GPU, IS_SIMULATED, counting_syncs, on_each_device
from tests.test_models.cases import few
from tests.test_sampling.test_local import make_requests, make_sampler
from thinkrl import ThinkRLError
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.sampling import LocalSampler, Request, SamplingParams, shared_prefix
from thinkrl.sampling.graphs import Graphs
from thinkrl.utils.accelerator import accelerator_of

SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "max_new_tokens": 20},
    {"temperature": 0, "repetition_penalty": 1.5},
    {"repetition_penalty": 3.0, "max_new_tokens": 5},
    {"stop": ["a", "e", "22"], "max_new_tokens": 30},
]


@pytest.fixture
def set_interval(monkeypatch):
    def run(interval):
        monkeypatch.setattr(shared_prefix, "_CPU_INTERVAL", interval)
        monkeypatch.setattr(shared_prefix, "_GPU_INTERVAL", interval)

    return run


@on_each_device
@pytest.mark.parametrize(
    ("interval", "max_concurrent"),
    [(3, 5), pytest.param(8, 12, marks=pytest.mark.exhaustive), (8, 64)],
)
@pytest.mark.parametrize(
    "architecture", few(["gpt2", "llama", "gpt_oss", "qwen3_5_text"], "gpt_oss", "qwen3_5_text")
)
def test_results_equal_those_of_the_plain_path_whatever_the_interval(
    architecture, interval, max_concurrent, device, set_interval
):
    model = tiny.make_model(architecture).to(device)
    requests = [request for settings in SETTINGS for request in make_requests(1, **settings)]
    expected = make_sampler(model, fast_path=False).sample(requests)
    set_interval(interval)

    traces = make_sampler(model, max_concurrent=max_concurrent).sample(requests)

    assert {trace.finish_reason for trace in expected} == {"stop_token", "stop_string", "length"}
    for trace, plain in zip(traces, expected, strict=True):
        assert (trace.token_ids, trace.finish_reason) == (plain.token_ids, plain.finish_reason)
        assert trace.sampler_logprobs == pytest.approx(plain.sampler_logprobs, abs=2e-4)


@on_each_device
def test_no_row_runs_past_the_end_of_the_context(device, set_interval):
    set_interval(8)
    model = tiny.make_model("gpt2", max_position_embeddings=16).to(device)
    prompt = tuple(range(4, 16))
    filling = [
        Request(prompt[:length], SamplingParams(max_new_tokens=16 - length)) for length in (2, 12)
    ]
    traces = make_sampler(model, stop_tokens=[]).sample(filling)
    assert [len(trace.token_ids) for trace in traces] == [16, 16]

    # This one is allowed more than fits, but stops in time.
    sampler = make_sampler(model, stop_tokens=traces[1].completion_ids[1:])
    (trace,) = sampler.sample([Request(prompt, SamplingParams(max_new_tokens=50))])
    assert trace.completion_ids == traces[1].completion_ids[:2]


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5_text"])
def test_an_overflow_after_a_rows_end_harms_no_one(architecture, set_interval):
    set_interval(8)
    model = tiny.make_model(architecture)
    stop_tokens = range(tiny.VOCAB_SIZE - 10, tiny.VOCAB_SIZE)
    sampler = make_sampler(model, stop_tokens=stop_tokens, max_concurrent=4)
    requests = make_requests(max_new_tokens=20)
    expected = [trace.token_ids for trace in sampler.sample(requests)]
    model.model.embed_tokens.weight.data[stop_tokens] = torch.nan

    assert [trace.token_ids for trace in sampler.sample(requests)] == expected
    with pytest.raises(ThinkRLError, match="not finite"):
        make_sampler(model, stop_tokens=[]).sample(requests)


class HostReads(TorchFunctionMode):
    """Logs the calls that move values between Python and a tensor."""

    NAMES = ("tolist", "numpy", "cpu", "item", "tensor", "as_tensor", "new_tensor")

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.log(function.__name__)
        return function(*args, **(kwargs or {}))


class HiddenReads(TorchDispatchMode):
    """Logs the operators that read a value, take one from the host, or have a shape from one."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = name == "lift_fresh" or tags & set(operator.tags)
        if waits:
            self.log(name)
        return operator(*args, **(kwargs or {}))


def endless_requests():
    """One token comes from the prefill, and the rest in two runs of eight."""
    changed = [{**settings, "max_new_tokens": 17, "stop": ()} for settings in SETTINGS]
    return [request for settings in changed for request in make_requests(1, **settings)]


@pytest.mark.parametrize(
    "architecture",
    few(
        ["gpt2", "llama", "qwen3", "phi", "opt", "gemma2", "gemma4_text", "qwen3_5_text", "lfm2"],
        "gpt2",
        "gemma4_text",
        "qwen3_5_text",
    ),
)
@pytest.mark.parametrize(("interval", "expected"), [(1, range(18)), (8, [0, 1, 9, 17])])
def test_the_host_waits_for_the_device_only_between_runs(
    interval, expected, architecture, set_interval, monkeypatch
):
    set_interval(interval)
    # As on a GPU.
    monkeypatch.setattr("thinkrl.models.kernels.truncation._num_to_sort", lambda p, _: p.shape[1])
    model, passes, waits = tiny.make_model(architecture), [], set()
    sampler = make_sampler(model, stop_tokens=[])
    model.lm_head.register_forward_hook(lambda *_: passes.append(1))

    def log(name):
        waits.add(len(passes))

    with HostReads(log), HiddenReads(log):
        sampler.sample(endless_requests())

    assert waits == set(expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("llama", torch.float16), ("gemma4_text", torch.float32), ("qwen3_5_text", torch.bfloat16)],
    ids=str,
)
def test_a_gpu_is_never_waited_for_within_a_run(architecture, dtype, set_interval):
    set_interval(8)
    model, counts = tiny.make_model(architecture, initializer_range=0.05).to(GPU, dtype), []
    sampler = make_sampler(model, stop_tokens=[])
    model.lm_head.register_forward_hook(lambda *_: counts.append(syncs.count()))

    with counting_syncs() as syncs:
        batch = Batch.from_traces(sampler.sample(endless_requests()))

    assert len(counts) == 17
    assert len(set(counts[1:9])) == len(set(counts[9:])) == 1
    # Between two runs, a few copies go each way for each of the five settings.
    assert counts[9] - counts[8] <= 16
    assert (batch["loss_mask"].sum(1) == 17).all()


@pytest.fixture
def passes(monkeypatch):
    """Sizes are rounded as for graphs on any device. Lists the shapes of each decoding pass."""
    seen, make, run = [], Graphs.__init__, Graphs.run

    def always_on(self, device):
        make(self, device)
        self.is_on = True

    def logged(self, function, *inputs):
        seen.append(tuple(tensor.shape for tensor in inputs))
        return run(self, function, *inputs) if not inputs[0].is_cpu else function(*inputs)

    monkeypatch.setattr(Graphs, "__init__", always_on)
    monkeypatch.setattr(Graphs, "run", logged)
    monkeypatch.setattr(shared_prefix, "_ROWS_AT_A_TIME", 8)
    return seen


@on_each_device
@pytest.mark.parametrize(
    ("architecture", "max_concurrent"),
    [("gpt2", 12), ("qwen3", 64), ("mixtral", 9), ("gemma4_text", 12), ("granitemoehybrid", 12)],
)
def test_idle_rows_and_replayed_passes_change_nothing(
    architecture, max_concurrent, device, passes, set_interval
):
    set_interval(2)
    model = tiny.make_model(architecture).to(device)
    requests = [request for settings in SETTINGS for request in make_requests(1, **settings)]
    expected = make_sampler(model, fast_path=False).sample(requests)

    traces = make_sampler(model, max_concurrent=max_concurrent).sample(requests)

    assert len(set(passes)) < len(passes)
    for trace, plain in zip(traces, expected, strict=True):
        assert trace.token_ids == plain.token_ids
        assert trace.sampler_logprobs == pytest.approx(plain.sampler_logprobs, abs=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_python_runs_only_until_a_pass_is_recorded_unless_it_waits_for_the_device(waits):
    model, calls = tiny.make_model().to(GPU), []
    sampler = make_sampler(model, stop_tokens=[])
    expected = make_sampler(model, fast_path=False, stop_tokens=[]).sample(endless_requests())
    model.model.norm.register_forward_hook(
        lambda _, inputs, output: calls.append(output.sum().item() if waits else None)
    )

    traces = sampler.sample(endless_requests())

    # The cache's probe and the prefill. Then a warm-up and the recording, or all 16 passes.
    assert len(calls) == (18 if waits else 4)
    assert [trace.token_ids for trace in traces] == [trace.token_ids for trace in expected]


@pytest.mark.gpu
def test_graphs_follow_the_weights_and_hold_no_more_memory_from_one_call_to_the_next():
    model = tiny.make_model(max_position_embeddings=512, initializer_range=0.05).to(GPU)
    policy = CausalPolicy(model, compute_dtype=torch.bfloat16)
    sampler, reserved = LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=[]), []
    for _ in range(4):
        batch = Batch.from_traces(sampler.sample(make_requests(max_new_tokens=140)))
        with torch.no_grad():
            logprobs = policy.score(batch).logprobs.cpu()
            model.model.layers[0].mlp.down_proj.weight.neg_()
        torch.testing.assert_close(batch["sampler_logprobs"], logprobs, atol=0.03, rtol=0)
        card = accelerator_of(policy.device)
        reserved.append(card.allocated_memory() if IS_SIMULATED else torch.cuda.memory_reserved())
    assert reserved[3] == reserved[2]
