"""A weight with a low-rank update, `W + left @ right`, whose products leave that sum unformed.

peft adapts stacked experts by forming the sum for all of them in every forward pass. With this
tensor in the weight's place, the experts' own code computes `x W + (x left) right` on the tokens
that were routed to each, whichever of transformers' implementations it runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_PRODUCTS = {"_grouped_mm", "grouped_mm", "grouped_mm_fallback", "bmm", "matmul", "__matmul__"}
_METADATA = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "requires_grad"}
_METADATA |= {"data_ptr"}
# A grouped matmul needs rows of whole 16-byte words.
_RANK_MULTIPLE = 8


class LowRankWeight(Tensor):
    """Acts as `weight + left @ right`. Only a use that it does not know makes it form that sum.

    Attributes:
        parts: `weight` `[..., m, n]`, `left` `[..., m, r]` and `right` `[..., r, n]`.
    """

    parts: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def of(cls, weight: Tensor, left: Tensor, right: Tensor) -> "LowRankWeight":
        """Lay the factors out for a grouped matmul, in the weight's dtype."""
        padding = -left.shape[-1] % _RANK_MULTIPLE
        left = nn.functional.pad(left.to(weight.dtype), (0, padding))
        right = nn.functional.pad(right.to(weight.dtype), (0, 0, 0, padding))
        return cls._holding(weight, left.contiguous(), right.contiguous())

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Compute a torch function of which an argument is such a weight."""
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        places = [place for place, arg in enumerate(args) if isinstance(arg, cls)]
        if name in _PRODUCTS and places == [1]:
            weight, left, right = args[1].parts
            return _through_both(func, args, kwargs, weight, left, right)
        if name == "linear" and places == [1] and len(args) == 2 and not kwargs:
            weight, left, right = args[1].parts
            return _through_both(func, args, kwargs, weight, right, left)
        if name in ("bmm", "matmul", "__matmul__") and places == [0] and not kwargs:
            weight, left, right = args[0].parts
            return func(weight, args[1]) + func(left, func(right, args[1]))
        if name == "transpose" and tuple(args[1:]) in ((-2, -1), (-1, -2)):
            weight, left, right = args[0].parts
            return cls._holding(weight.mT, right.mT, left.mT)
        if (
            name == "__getitem__"
            and places == [0]
            and args[0].ndim == 3
            and _is_of_experts(args[1])
        ):
            return cls._holding(*(part[args[1]] for part in args[0].parts))
        args, kwargs = tree_map_only(cls, cls._formed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def _holding(cls, weight: Tensor, left: Tensor, right: Tensor) -> "LowRankWeight":
        self = Tensor._make_subclass(cls, weight.detach(), left.requires_grad)
        self.parts = weight, left, right
        return self

    def _formed(self) -> Tensor:
        weight, left, right = self.parts
        return weight + left @ right


def _through_both(
    product: Callable[..., Tensor],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    weight: Tensor,
    first: Tensor,
    second: Tensor,
) -> Tensor:
    inputs, _, *rest = args
    narrow = product(inputs, first, *rest, **kwargs)
    return product(inputs, weight, *rest, **kwargs) + product(narrow, second, *rest, **kwargs)


def _is_of_experts(index: object) -> bool:
    """Whether an index selects along the first axis alone."""
    return isinstance(index, int) or (torch.is_tensor(index) and index.ndim <= 1)
