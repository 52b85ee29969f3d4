import peft
import pytest
import torch

from tests import tiny
from tests.devices import only_on_cuda
from tests.test_models.test_gpu.helpers import assert_scores_as_transformers
from thinkrl import InputError
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy, ScalarPolicy
from thinkrl.sampling import LocalSampler, Request, SamplingParams


class Backend:
    """Runs each graph as it was traced, which is quick, and counts."""

    def __init__(self):
        self.num_graphs = self.num_calls = 0

    def __call__(self, graph, inputs):
        self.num_graphs += 1

        def run(*arguments):
            self.num_calls += 1
            return graph(*arguments)

        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    counter = Backend()
    with torch.compiler.set_stance(force_backend=counter):
        yield counter
    torch.compiler.reset()


def with_lora(model):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("adapt", "options", "num_calls"),
    [
        # Two layers of an MLP and two norms, and the last norm.
        (False, {}, 7),
        (False, {"fast_path": False}, 7),
        (True, {"activation_checkpointing": True}, 13),
    ],
)
def test_compiled_scores_and_gradients_equal_those_of_transformers(
    adapt, options, num_calls, backend
):
    model = with_lora(tiny.make_model()) if adapt else tiny.make_model()
    names = list(model.state_dict())

    assert_scores_as_transformers(CausalPolicy(model, compile=True, **options))

    assert backend.num_calls == num_calls
    assert list(model.state_dict()) == names
    assert all("forward" not in vars(module) for module in model.modules())


def test_new_shapes_and_copies_need_no_new_graphs(backend):
    policy = CausalPolicy(tiny.make_model(), compile=True)
    sampler = LocalSampler(policy, tiny.make_tokenizer(), stop_tokens=[])

    def step(size):
        params = [SamplingParams(max_new_tokens=2 + row) for row in range(size)]
        traces = sampler.sample([Request((4, 5) * size, p, seed) for seed, p in enumerate(params)])
        batch = Batch.from_traces(traces)
        policy.frozen_copy().score_in_parts(batch, 1000)
        policy.score(batch).logprobs.sum().backward()

    step(3)
    num_graphs, num_calls = backend.num_graphs, backend.num_calls
    for size in (2, 5, 8):
        step(size)

    assert backend.num_graphs == num_graphs
    assert backend.num_calls > 3 * num_calls > 0


def test_a_frozen_copy_computes_with_its_own_weights(backend):
    model, rows = tiny.make_model(), tiny.grouped_rows()
    policy, batch = CausalPolicy(model, compile=True), Batch.from_mapping(rows)
    expected = policy.score_in_parts(batch, 1000).logprobs
    frozen = policy.frozen_copy()
    model.model.layers[0].mlp.up_proj.weight.data.zero_()
    torch.testing.assert_close(frozen.score_in_parts(batch, 1000).logprobs, expected)
    assert ScalarPolicy.from_trunk_of(policy).compiles


def test_hooks_run_outside_the_graphs(backend):
    model, traced = tiny.make_model(), []
    policy, layer = CausalPolicy(model, compile=True), model.model.layers[0]
    for module in (layer, layer.input_layernorm, layer.mlp.up_proj):
        module.register_forward_pre_hook(lambda *_: traced.append(torch.compiler.is_compiling()))

    policy.score(Batch.from_mapping(tiny.grouped_rows()))

    assert traced == [False] * 3
    assert backend.num_calls == 6


def test_what_cannot_be_compiled_is_explained(backend, monkeypatch, caplog):
    CausalPolicy(tiny.make_model("opt"), compile=True)
    assert "model.compile has no effect" in caplog.text

    def fail(*_):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr(Backend, "__call__", fail)
    with pytest.raises(InputError, match=r"model\.compile.*turn it off"):
        CausalPolicy(tiny.make_model(), compile=True).score(Batch.from_mapping(tiny.grouped_rows()))


@pytest.mark.gpu
@only_on_cuda
@pytest.mark.parametrize("checkpointing", [False, True])
def test_kernels_compiled_for_a_gpu_equal_transformers_on_the_cpu(checkpointing):
    model = tiny.make_model().cuda()
    policy = CausalPolicy(model, compile=True, activation_checkpointing=checkpointing)
    assert_scores_as_transformers(policy)
