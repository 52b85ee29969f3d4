"""Each optimiser's updates, against torch's own in float32."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.test_engine.test_optimizers.own import SETTINGS
from thinkrl.engine.base import Trainable, norm_of
from thinkrl.engine.config import OptimizerChoice, OptimizerConfig
from thinkrl.engine.ddp import DDPEngine
from thinkrl.engine.optimizers.building import OptimizerFactory

COMPENSATED = {"weights": "bfloat16", "rounding": "compensated"}


def engine_of(module, section, seed=0, **settings):
    config = OptimizerConfig(max_grad_norm=None, **settings)
    factory = OptimizerFactory(config, OptimizerChoice(**section), seed)
    return DDPEngine({"policy": Trainable(module, config.learning_rate)}, factory)


def holding(values):
    return nn.ParameterDict({"weight": values.clone()})


def descend(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient.to(weight.dtype, copy=True)
        optimizer.step()
    return weight.detach().float()


def test_the_default_is_torchs_fused_adamw():
    optimizer = engine_of(nn.Linear(2, 2), {}).optimizer
    assert type(optimizer) is torch.optim.AdamW
    assert optimizer.defaults["fused"]


def test_compensated_weights_are_those_of_float32_rounded():
    torch.manual_seed(0)
    # Several chunks, and a strided weight.
    start, gradients = torch.randn(701, 400).bfloat16().T, torch.randn(6, 400, 701).bfloat16()
    module, wide = holding(start), start.float().contiguous().requires_grad_()
    settings = {"weight_decay": 0.1, "adam_betas": (0.8, 0.9), "adam_eps": 1e-3}
    engine = engine_of(module, COMPENSATED, learning_rate=1e-3, **settings)
    reference = torch.optim.AdamW([wide], 1e-3, (0.8, 0.9), 1e-3, 0.1)

    actual = descend(engine.optimizer, module.weight, gradients)

    expected = descend(reference, wide, gradients).bfloat16().float()
    assert (actual != expected).float().mean() < 1e-3
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-8)


@pytest.mark.parametrize("name", ["adamw", "adamw_8bit"])
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_updates_that_plain_bfloat16_loses_survive(name, rounding):
    start = torch.tensor([0.02, -0.02]).repeat(2**14).bfloat16()
    gradients = torch.ones(122, len(start))  # 122e-6 is one step of bfloat16 at 0.02.
    module, plain = holding(start), start.clone().requires_grad_()
    engine = engine_of(module, {"name": name, "weights": "bfloat16", "rounding": rounding})

    moved = start - descend(engine.optimizer, module.weight, gradients)

    assert descend(torch.optim.AdamW([plain], 1e-6), plain, gradients).equal(start.float())
    assert moved.view(-1, 2).mean(0).tolist() == pytest.approx([122e-6] * 2, rel=0.05)


def test_the_seed_alone_decides_the_rounding():
    def result(seed):
        module = holding(torch.ones(5000).bfloat16())
        engine = engine_of(module, SETTINGS["8bit_stochastic"], seed, learning_rate=1e-3)
        return descend(engine.optimizer, module.weight, torch.ones(3, 5000))

    first, before = result(0), torch.manual_seed(5).get_state()
    assert first.equal(result(0))
    assert not first.equal(result(1))
    assert torch.get_rng_state().equal(before)


def test_a_compensated_weight_may_be_set_to_zero():
    module = holding(torch.ones(8).bfloat16())
    engine = engine_of(module, COMPENSATED)
    descend(engine.optimizer, module.weight, torch.ones(1, 8))
    nn.init.zeros_(module.weight)
    values = descend(engine.optimizer, module.weight, torch.ones(1, 8))
    assert values.tolist() == pytest.approx([-1e-6] * 8, rel=0.01)


@pytest.mark.parametrize(("spread", "density"), [(0, 1), (2, 1), (1, 0.02)])
def test_8_bit_moments_follow_adamw_whatever_the_gradients_scales(spread, density):
    torch.manual_seed(0)
    size = 5000  # The last block is not full.
    gradients = (0.3 * torch.randn(size) + torch.randn(200, size)) * 1e-3
    gradients *= (spread * torch.randn(size)).exp() * (torch.rand(200, size) < density)
    gradients[:, :300] = 0
    module, wide = holding(torch.zeros(size)), torch.zeros(size, requires_grad=True)
    engine = engine_of(module, SETTINGS["8bit"], learning_rate=1e-3)

    actual = descend(engine.optimizer, module.weight, gradients)

    expected = descend(torch.optim.AdamW([wide], 1e-3, weight_decay=0), wide, gradients)
    tiny.assert_same_direction(actual, expected, tolerance=0.08)
    assert not actual[:300].any()


@pytest.mark.parametrize("section", [{}, COMPENSATED], ids=["float32", "compensated"])
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(section):
    dtype = torch.bfloat16 if section else torch.float32
    model = tiny.make_model("qwen3_moe").to(dtype)
    muon = {"name": "muon", "momentum": 0.8, **section}
    engine = engine_of(model, muon, learning_rate=0.01, weight_decay=0.1)
    copies = {
        name: [part.detach().float().clone() for part in (w if w.ndim == 3 else [w])]
        for name, w in model.named_parameters()
    }
    hidden = [name for name in copies if ".layers." in name and "norm" not in name]
    references = [
        torch.optim.Muon(
            [part for name in hidden for part in copies[name]],
            lr=0.01,
            momentum=0.8,
            adjust_lr_fn="match_rms_adamw",
        ),
        torch.optim.AdamW(
            [copies[n][0] for n in copies if n not in hidden], 0.01, weight_decay=0.1
        ),
    ]

    for _ in range(2):
        for name, weight in model.named_parameters():
            weight.grad = torch.randn_like(weight)
            for part, gradient in zip(
                copies[name], weight.grad.view(-1, *copies[name][0].shape), strict=True
            ):
                part.grad = gradient.float().clone()
        for optimizer in (engine.optimizer, *references):
            optimizer.step()

    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, torch.stack(copies[name]).view_as(weight).to(dtype))


@pytest.mark.parametrize(
    ("section", "settings", "reference"),
    [
        ({"name": "torch.optim:SGD", "momentum": 0.9}, {}, {"momentum": 0.9}),
        ({"name": "torch.optim:AdamW"}, {}, {"weight_decay": 0}),
        (
            {"name": "torch.optim:NAdam"},
            {"adam_betas": (0.5, 0.6), "adam_eps": 0.1, "weight_decay": 0.2},
            {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2},
        ),
        ({"name": "torch.optim:Adadelta"}, {}, {}),
    ],
)
def test_an_imported_optimiser_gets_its_options_and_the_schedule(section, settings, reference):
    start, gradients = torch.randn(7), torch.randn(3, 7)
    module, own = holding(start), start.clone().requires_grad_()
    engine = engine_of(module, section, learning_rate=0.2, **settings)
    engine.scale_learning_rates(0.5)
    expected = getattr(torch.optim, section["name"].split(":")[1])([own], lr=0.1, **reference)
    actual = descend(engine.optimizer, module.weight, gradients)
    assert actual.equal(descend(expected, own, gradients))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.reads = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        self.reads += func is torch.ops.aten._local_scalar_dense.default
        if torch.is_tensor(output) and not func.is_view:
            self.largest = max(self.largest, output.numel())
        return output


@pytest.mark.parametrize("name", ["stochastic", "8bit_stochastic", "8bit_compensated"])
def test_a_step_copies_no_whole_weight_and_reads_no_value(name):
    module = holding(torch.ones(2**19).bfloat16())
    engine = engine_of(module, SETTINGS[name])
    descend(engine.optimizer, module.weight, torch.ones(1, 2**19))
    with Watch() as watch:
        engine.optimizer.step()
    assert watch.largest <= 2**17
    assert watch.reads == 0


@pytest.mark.parametrize(
    ("section", "per_weight"),
    [
        ({}, 16),
        (SETTINGS["8bit"], 10.03),
        (SETTINGS["stochastic"], 12),
        (COMPENSATED, 14),
        (SETTINGS["8bit_stochastic"], 6.03),
        (SETTINGS["8bit_compensated"], 8.03),
        (SETTINGS["muon"], 12),
        (SETTINGS["muon_stochastic"], 8),
        (SETTINGS["adafactor"], 8.09),
        ({"name": "torch.optim:SGD"}, 8),
        ({"name": "torch.optim:Adam", "amsgrad": True}, 20),
    ],
)
def test_the_memory_to_come_is_what_the_first_step_takes(section, per_weight):
    layer = nn.Linear(64, 128, bias=False, dtype=getattr(torch, section.get("weights", "float32")))
    engine, weight = engine_of(layer, section), layer.weight
    foreseen = engine.bytes_to_come()

    descend(engine.optimizer, weight, torch.ones(1, 128, 64))

    state = filter(torch.is_tensor, engine.optimizer.state[weight].values())
    assert foreseen == pytest.approx(weight.grad.nbytes + sum(t.nbytes for t in state), abs=4)
    assert (foreseen + weight.nbytes) / weight.numel() == pytest.approx(per_weight, abs=0.01)
    engine.optimizer.zero_grad()
    assert engine.bytes_to_come() == weight.nbytes


def test_the_norm_of_bfloat16_gradients_is_taken_in_float32():
    gradients = [torch.randn(size).bfloat16() for size in (3, 1000)] + [torch.randn(5)]
    expected = torch.cat([gradient.double() for gradient in gradients]).norm()
    assert float(norm_of(gradients)) == pytest.approx(float(expected), rel=1e-6)


def test_a_long_sum_of_bfloat16_gradients_is_warned_of(caplog):
    module = holding(torch.ones(2).bfloat16())
    engine = engine_of(module, SETTINGS["stochastic"])
    for count, num_warnings in ((256, 0), (300, 1)):
        for _ in range(count):
            engine.backward(module.weight.sum())
        engine.step()
        assert caplog.text.count("micro-batches in bfloat16") == num_warnings


def test_a_failed_update_keeps_the_earlier_state_and_no_new_one():
    def fail(*_):
        raise MemoryError

    module = holding(torch.ones(2))
    engine = engine_of(module, {"name": "torch.optim:SGD", "momentum": 0.9})
    for has_state in (False, True):
        engine.backward(module.weight.sum())
        with engine.optimizer.register_step_post_hook(fail), pytest.raises(MemoryError):
            engine.step()
        engine.abandon_update()
        assert bool(engine.state_dict()["optimizer"]) == has_state
        engine.backward(module.weight.sum())
        engine.step()
