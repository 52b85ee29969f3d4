"""The simulated card fails where CUDA does. On a real card, these tests check that claim."""

import pytest
import torch

from tests.devices import GPU, IS_SIMULATED, counting_syncs
from thinkrl.sampling.graphs import Graphs
from thinkrl.utils.accelerator import accelerator_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "mix",
    [
        lambda on_card, on_host: on_card + on_host,
        lambda on_card, on_host: torch.cat([on_card, on_host]),
        lambda on_card, on_host: on_host[on_card.long()],
        lambda on_card, on_host: on_card.gather(0, on_host.long()),
        lambda on_card, on_host: on_host.add_(on_card[0]),
    ],
)
def test_operands_on_two_devices_are_refused(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(3, device=GPU), torch.ones(3))


@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda x: (x * torch.tensor(2.0)).softmax(0)[x.long()], False),
        (lambda x: x[0].item(), True),
        (lambda x: x.tolist(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x.nonzero(), True),
        (lambda x: x[[0, 1]], True),
        (lambda x: torch.tensor([1, 2], device=x.device), True),
    ],
)
def test_a_host_sync_is_counted(use, waits):
    values = torch.ones(3, device=GPU)
    with counting_syncs() as counter:
        use(values)
        assert bool(counter.count()) == waits


def test_memory_follows_storages_in_blocks():
    card = accelerator_of(torch.device(GPU))
    before = card.allocated_memory()
    view = torch.zeros(1000, device=GPU)[:1]
    assert card.allocated_memory() - before == 4096
    del view
    assert card.allocated_memory() == before


def test_autocast_narrows_matmuls_widens_sums_and_keeps_one_copy_of_a_weight():
    card, layer = accelerator_of(torch.device(GPU)), torch.nn.Linear(64, 64, False, GPU)
    inputs = torch.ones(64, device=GPU)
    with torch.no_grad(), torch.autocast(GPU, torch.bfloat16):
        assert (layer(inputs).dtype, layer(inputs).sum().dtype) == (torch.bfloat16, torch.float32)
        inside = card.allocated_memory()
    assert inside - card.allocated_memory() == 2 * 64 * 64


def test_a_graph_replays_kernels_and_not_python():
    graphs, state, factors = Graphs(torch.device(GPU)), torch.zeros(1, device=GPU), [1, 2, 3, 4]

    def add(x):
        return state.add_(x * factors.pop(0)).clone()

    totals = [graphs.run(add, torch.ones(1, device=GPU)).item() for _ in range(4)]
    assert totals == [1, 3, 5, 7]


def test_graphs_that_take_turns_on_a_card_survive_each_other_and_an_emptied_cache():
    card = accelerator_of(torch.device(GPU))
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(GPU)
    first, second = Graphs(card.device), Graphs(card.device)
    for graphs in (first, first, first, second, second, second, first, first, first):
        card.release_cached_memory()
        torch.testing.assert_close(graphs.run(weight.matmul, weight), weight @ weight)


def test_a_pass_that_cannot_be_recorded_goes_on_without_graphs(caplog, monkeypatch):
    def fail(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(accelerator_of(torch.device(GPU)), "capture", fail)
    graphs, ones = Graphs(torch.device(GPU)), torch.ones(1, device=GPU)
    assert [graphs.run(torch.neg, n * ones).item() for n in range(4)] == [0, -1, -2, -3]
    assert caplog.text.count("without CUDA graphs") == 1


@pytest.mark.parametrize("is_cured", [True, False])
def test_a_capture_that_lacks_memory_is_tried_again_with_an_empty_cache(is_cured, monkeypatch):
    card, releases = accelerator_of(torch.device(GPU)), []
    real_capture = card.capture

    def capture(function):
        if not (releases and is_cured):
            raise torch.OutOfMemoryError
        return real_capture(function)

    monkeypatch.setattr(card, "capture", capture)
    monkeypatch.setattr(card, "release_cached_memory", lambda: releases.append(1))
    graphs, ones = Graphs(card.device), torch.ones(1, device=GPU)
    assert [graphs.run(torch.neg, n * ones).item() for n in range(6)] == [0, -1, -2, -3, -4, -5]
    assert (graphs.is_on, releases) == (is_cured, [1])


@pytest.mark.skipif(not IS_SIMULATED, reason="a real card would read whatever is there")
def test_a_graph_that_reads_a_freed_tensor_is_caught():
    graphs, cache = Graphs(torch.device(GPU)), [torch.zeros(2, device=GPU)]

    def run():
        return graphs.run(lambda x: x + cache[0], torch.ones(2, device=GPU))

    run(), run()
    cache[0] = torch.ones(2, device=GPU)
    with pytest.raises(RuntimeError, match="freed"):
        run()
