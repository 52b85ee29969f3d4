"""Running the MLPs and norms of a model through `torch.compile`.

These blocks hold most of a decoder's element-wise work, which is what the compiler fuses. They
treat each token alone, so one graph serves every layer and every number of tokens. Attention
changes with each pack, and sharding hooks sit on the layers, so both stay outside the graphs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException

from thinkrl.utils.errors import InputError, first_line

# A class needs a graph for each mix of gradient mode, frozen weights, width and one token or many.
# That is a fixed number, but above the 8 at which torch gives up.
_MAX_GRAPHS = 64
_active: ContextVar[bool] = ContextVar("compiling", default=False)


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


def is_compiling() -> bool:
    """Whether the caller is within `compiled_blocks`."""
    return _active.get()


@contextmanager
def compiled_blocks(model: nn.Module) -> Iterator[None]:
    """Run compiled code within the block. No module is replaced, so no weight is renamed."""
    blocks, token = set(compilable_blocks(model)), _active.set(True)
    for block in blocks:
        vars(block)["forward"] = partial(_compile(type(block).forward), block)
    try:
        with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
            yield
    except TorchDynamoException as error:
        raise InputError(
            f"model.compile: torch could not compile the model ({first_line(error)}). "
            "It needs a C++ compiler, and Triton on a GPU. Install them, or turn it off."
        ) from error
    finally:
        _active.reset(token)
        for block in blocks:
            del vars(block)["forward"]


@cache
def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(forward, dynamic=True)


def _has_hooks_inside(block: nn.Module) -> bool:
    return any(
        inner._forward_pre_hooks or inner._forward_hooks or "forward" in vars(inner)
        for inner in block.modules()
        if inner is not block
    )
