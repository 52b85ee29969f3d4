"""Faster forward passes, with the same results, for the norms and MLPs: compiled, or by hand.

These blocks hold most of a decoder's element-wise work, which is what a compiler fuses. They treat
each token alone, so one graph serves every layer and every number of tokens. Attention changes
with each pack, and sharding hooks sit on the layers, so both stay outside the graphs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.utils.checkpoint import checkpoint
from transformers.activations import SiLUActivation

from thinkrl.models.kernels import native
from thinkrl.models.kernels.elementwise import rms_norm, swiglu
from thinkrl.models.patching import Forwards, forwards_replaced
from thinkrl.utils.errors import InputError, first_line

# A class needs a graph for each mix of gradient mode, frozen weights, width and one token or many.
# That is a fixed number, but above the 8 at which torch gives up.
_MAX_GRAPHS = 64
# Fewer activations than this are not worth the bookkeeping of computing them again.
_LEAST_RECOMPUTED = 2**16
_EPSILONS = ("variance_epsilon", "eps")

Forward = Callable[[Any, Tensor], Tensor]


def compilable_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost MLPs and norms, known by transformers' convention for class names.

    torch's own norms are single kernels already. A block with hooks inside it, as ZeRO-3 puts on
    every linear layer, is passed over: the compiler would have to trace them.
    """
    kind = type(module)
    is_block = kind.__name__.endswith(("MLP", "Norm")) and not kind.__module__.startswith("torch.")
    if is_block and "forward" not in vars(module) and not _has_hooks_inside(module):
        yield module
    else:
        for child in module.children():
            yield from compilable_blocks(child)


@contextmanager
def compiled_blocks(model: nn.Module) -> Iterator[None]:
    """Run the norms and MLPs through `torch.compile` within the block."""
    forwards: Forwards = {
        b: partial(_compile(type(b).forward), b) for b in compilable_blocks(model)
    }
    try:
        with forwards_replaced(forwards), torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
            yield
    except TorchDynamoException as error:
        raise InputError(
            f"model.compile: torch could not compile the model ({first_line(error)}). "
            "It needs a C++ compiler, and Triton on a GPU. Install them, or turn it off."
        ) from error


@cache
def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(forward, dynamic=True)


def _has_hooks_inside(block: nn.Module) -> bool:
    return any(
        inner._forward_pre_hooks or inner._forward_hooks or "forward" in vars(inner)
        for inner in block.modules()
        if inner is not block
    )


def cheaper_forwards(model: nn.Module) -> Forwards:
    """Return a forward pass for each norm and gated MLP. A probe decides, and no model's name."""
    forwards: Forwards = {}
    for block in compilable_blocks(model):
        forward = _normalise if type(block).__name__.endswith("Norm") else _gate
        if _suits(forward, block):
            forwards[block] = partial(forward, block)
        elif forward is _normalise and _suits(_unfused_from_one, block):
            forwards[block] = partial(_normalise_from_one, block)
        elif forward is _normalise and not any(block.children()):
            forwards[block] = partial(_recompute, block)
    return forwards


def _normalise(norm: Any, hidden: Tensor) -> Tensor:
    """One kernel on a GPU, where transformers launches seven. It stores only its input."""
    weight, eps = norm.weight, _epsilon(norm)
    if hidden.dtype != weight.dtype:
        return type(norm).forward(norm, hidden)  # type: ignore[no-any-return]
    if native.takes(hidden, weight) and weight.shape == hidden.shape[-1:]:
        return rms_norm(hidden, weight, eps)

    def run(states: Tensor) -> Tensor:
        # CUDA's autocast would return float32, which quantised layers pass on to all activations.
        with torch.autocast(states.device.type, enabled=False):
            return nn.functional.rms_norm(states, weight.shape, weight, eps)

    return _storing_nothing(run, hidden) if hidden.is_cpu else run(hidden)


def _normalise_from_one(norm: Any, hidden: Tensor) -> Tensor:
    """Gemma's and Qwen3.5's norm, which scales by `1 + weight`."""
    if native.takes(hidden, norm.weight) and norm.weight.shape == hidden.shape[-1:]:
        return rms_norm(hidden, 1 + norm.weight, _epsilon(norm))
    return _recompute(norm, hidden)


def _unfused_from_one(norm: Any, hidden: Tensor) -> Tensor:
    """What the probe takes for `_normalise_from_one`, whose fallback is the class's own code."""
    return nn.functional.rms_norm(hidden, norm.weight.shape, 1 + norm.weight, _epsilon(norm))


def _epsilon(norm: Any) -> float:
    return next(vars(norm)[name] for name in _EPSILONS if name in vars(norm))  # type: ignore[no-any-return]


def _recompute(norm: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Run any other norm by its own code."""
    run = partial(type(norm).forward, norm, **kwargs)
    return _storing_nothing(run, *args) if args else run()


def _gate(mlp: Any, hidden: Tensor) -> Tensor:
    """Store two of the four wide activations. The other two are element-wise, and so are cheap."""
    gate, up = mlp.gate_proj(hidden), mlp.up_proj(hidden)
    is_swiglu = type(mlp.act_fn) in (nn.SiLU, SiLUActivation) and gate.shape == up.shape
    if is_swiglu and native.takes(gate, up):
        return mlp.down_proj(swiglu(gate, up))  # type: ignore[no-any-return]
    # It is computed again after the policy's block has ended, and must take the same way.
    as_now: Forwards = {mlp.down_proj: mlp.down_proj.forward}

    def run(gate: Tensor, up: Tensor) -> Tensor:
        product = mlp.act_fn(gate) * up
        with forwards_replaced(as_now):
            output: Tensor = mlp.down_proj(product)
        return output

    # Computing again stops once the last input is there, which is before the matmul.
    return _storing_nothing(run, gate, up)


def _storing_nothing(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or inputs[0].numel() < _LEAST_RECOMPUTED:
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output


def _suits(forward: Forward, block: nn.Module) -> bool:
    if forward is _gate:
        parts = dict(block.named_children())
        is_plain = parts.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        # An adapter's dropout is off only while the policy runs, and not in the backward pass.
        if not is_plain or type(parts["down_proj"]) is not nn.Linear:
            return False
    epsilons = tuple(name for name in _EPSILONS if name in vars(block))
    weights = [name for name, _ in block.named_parameters()]
    if forward is not _gate and (len(epsilons) != 1 or weights != ["weight"]):
        return False
    kind: Any = type(block)
    return _agree(kind, kind.forward, forward, epsilons)


@cache
@torch.no_grad()
def _agree(kind: Any, own: Forward, other: Forward, epsilons: tuple[str, ...]) -> bool:
    """Run a class's own code on a stand-in, which lacks any setting of its own, such as a clamp."""
    # In float64, so that no C kernel is built for a model that is on a GPU.
    hidden = torch.linspace(-40, 50, 24, dtype=torch.float64, device="cpu").view(1, 3, 8)
    block = kind.__new__(kind)
    nn.Module.__init__(block)
    vars(block).update(dict.fromkeys(epsilons, 100.0), weight=hidden[0, 0])
    block.gate_proj, block.up_proj, block.act_fn = torch.neg, torch.cos, torch.abs
    block.down_proj = nn.AvgPool1d(2, stride=1)
    try:
        return torch.allclose(own(block, hidden), other(block, hidden), atol=1e-5)
    except (TypeError, AttributeError, RuntimeError, ValueError):
        return False
