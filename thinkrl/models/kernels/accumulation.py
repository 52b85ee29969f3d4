"""Adding a weight's gradient straight to its `.grad`, where autograd would first make a copy.

For the embeddings and the head, those copies are the largest tensors of a backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from thinkrl.models.kernels import native

_is_on = ContextVar("accumulating_in_place", default=False)


@contextmanager
def accumulating_in_place() -> Iterator[None]:
    """Allow it within a plain `loss.backward()`, for weights that nothing shards or wraps."""
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def running_gradient(weight: Tensor) -> Tensor | None:
    """Return the `.grad` that a backward pass may add to, instead of returning a gradient."""
    if not (_is_on.get() and weight.is_leaf and native.is_plain(weight)):
        return None
    return None if weight._backward_hooks or weight._post_accumulate_grad_hooks else weight.grad
