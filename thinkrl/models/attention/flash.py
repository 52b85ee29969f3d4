"""Attention over a prefix tree with a variable-length flash kernel, which needs no mask."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from thinkrl.models.attention.interface import Attention, AttentionKind, AttentionOptions
from thinkrl.models.attention.masked import MaskedAttention
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.kernels.head import at_least_float32
from thinkrl.utils.accelerator import accelerator_of
from thinkrl.utils.errors import first_line
from thinkrl.utils.logging import logger

Kernel = Callable[..., Tensor]
"""A function with the contract of `flash_attn.flash_attn_varlen_func`."""

# The most keys that one call of the kernel gathers, for each node of the tree.
_KEYS_PER_NODE = 8
_LARGEST_HEAD = 256
_PROBE_TOLERANCE = 3e-2


class FlashTreeAttention:
    """Each node of a prefix tree attends to itself and its ancestors, as in `MaskedAttention`.

    In depth-first order, the tree is a series of chains that each end at a leaf. To the kernel, a
    chain is one sequence: its nodes are the queries, and the whole path from the root gives the
    keys. The kernel aligns its causal mask to the last key, which is just what that needs.

    A shared prefix's keys are copied for each chain. If that is many, the chains go in several
    calls that store nothing and are computed again, which keeps memory linear in the pack.

    The kernel computes in `dtype`, and reads no key beyond the `window`.
    """

    def __init__(
        self, tree: PrefixTree, kernel: Kernel, dtype: torch.dtype, *, window: int | None = None
    ) -> None:
        self._kernel, self._dtype, self._window = kernel, dtype, window
        positions = tree.positions.cpu().numpy()
        groups = _group(_chains(positions, window), _KEYS_PER_NODE * len(positions))
        self._calls = [_Call.build(group, tree.positions.device) for group in groups]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        parts = query.split([call.num_queries for call in self._calls])
        outputs = []
        for call, queries in zip(self._calls, parts, strict=True):
            attend = partial(self._attend, call, queries, key, value, options)
            if torch.is_grad_enabled() and len(self._calls) > 1:
                outputs.append(checkpoint(attend, use_reentrant=False))
            else:
                outputs.append(attend())
        return torch.cat(outputs)[None]

    def _attend(
        self, call: "_Call", query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        # Gathered in float32, so that the gradients of a prefix's copies are summed in it.
        key, value = (at_least_float32(s).index_select(0, call.keys) for s in (key, value))
        return self._kernel(
            *(states.to(self._dtype) for states in (query, key, value)),
            cu_seqlens_q=call.query_offsets,
            cu_seqlens_k=call.key_offsets,
            max_seqlen_q=call.longest_chain,
            max_seqlen_k=call.longest_path,
            softmax_scale=options.scale,
            causal=True,
            window_size=(-1, -1) if self._window is None else (self._window - 1, 0),
            softcap=options.softcap or 0.0,
        )


class _Chain(NamedTuple):
    length: int
    path: NDArray[np.int64]


class _Call(NamedTuple):
    """Neighbouring chains, in the kernel's terms."""

    num_queries: int
    keys: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    longest_chain: int
    longest_path: int

    @classmethod
    def build(cls, chains: list[_Chain], device: torch.device) -> "_Call":
        lengths, depths = [c.length for c in chains], [len(c.path) for c in chains]
        keys = torch.as_tensor(np.concatenate([chain.path for chain in chains]), device=device)
        query_offsets, key_offsets = (
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
            for sizes in (lengths, depths)
        )
        return cls(sum(lengths), keys, query_offsets, key_offsets, max(lengths), max(depths))


def _chains(positions: NDArray[np.int64], window: int | None) -> Iterator[_Chain]:
    # A node is the child of the one before it exactly when its position is one greater.
    branches = np.flatnonzero(np.diff(positions) != 1) + 1
    path = np.zeros(0, dtype=np.int64)
    for start, end in pairwise([0, *branches.tolist(), len(positions)]):
        path = np.concatenate([path[: positions[start]], np.arange(start, end)])
        first_seen = 0 if window is None else max(0, positions[start] + 1 - window)
        yield _Chain(end - start, path[first_seen:])


def _group(chains: Iterator[_Chain], max_keys: int) -> list[list[_Chain]]:
    groups: list[list[_Chain]] = [[]]
    num_keys = 0
    for chain in chains:
        num_keys += len(chain.path)
        if num_keys > max_keys:
            groups.append([])
            num_keys = len(chain.path)
        groups[-1].append(chain)
    return groups


def find_kernel(device: torch.device, dtype: torch.dtype, kind: AttentionKind) -> Kernel | None:
    """Return flash-attn's kernel or else torch's, if it passes a probe for this kind of layer."""
    # Neither kernel has sinks, or heads above this size.
    if kind.has_sinks or kind.heads[0][1] > _LARGEST_HEAD or not _is_supported(device, dtype):
        return None
    # torch's own needs an Ampere GPU or a later one, and has no soft cap.
    has_own = (card := accelerator_of(device)) is not None and card.has_bfloat16
    for kernel in (_import_kernel(), _torch_kernel if has_own and not kind.softcap else None):
        if kernel and _passes_probe(kernel, device, dtype, kind):
            return kernel
    return None


def kernel_name(kernel: Kernel | None) -> str:
    """Name what `find_kernel` returned, for a message."""
    if kernel is None:
        return "torch's masked attention"
    return "torch's flash kernel" if kernel is _torch_kernel else "flash-attn"


def _torch_kernel(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """The FlashAttention-2 that torch ships. Its public wrapper changes from release to release."""
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    left, right = (None if size < 0 else size for size in options["window_size"])
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *(query.contiguous(), key, value, *(options[name] for name in names)),
        dropout_p=0.0,
        is_causal=options["causal"],
        return_debug_mask=False,
        scale=options["softmax_scale"],
        window_size_left=left,
        window_size_right=right,
    )[0]
    return output


def _is_supported(device: torch.device, dtype: torch.dtype) -> bool:
    return accelerator_of(device) is not None and dtype in (torch.bfloat16, torch.float16)


@cache
def _import_kernel() -> Kernel | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except Exception as error:
        # A build for another torch or CUDA may raise anything.
        if not (isinstance(error, ModuleNotFoundError) and error.name == "flash_attn"):
            fault = f"it does not load ({first_line(error)}). Reinstall it for this torch"
            logger.warning(f"flash-attn is not used, because {fault}.")
        return None
    kernel: Kernel = flash_attn_varlen_func
    return kernel


@cache
def _passes_probe(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, kind: AttentionKind
) -> bool:
    """Compare outputs and gradients with those of `MaskedAttention` in float32."""
    sequences = [[0] * 40, [0] * 30 + [1] * 5, [0] * 30 + [2], [0] + [1] * 9, [1] * 3]
    # The layer's own window and cap would not show on so short a probe.
    window, softcap = kind.window and 7, kind.softcap and 1.0
    # Not the kernel's default scale, so that ignoring it would show.
    options = AttentionOptions(0.7 * kind.heads[0][1] ** -0.5, window, softcap)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, None, False):
        tree = PrefixTree.build(sequences, device)
        expected = _run_probe(MaskedAttention(tree, window=window), tree, kind, options)
        try:
            flash = FlashTreeAttention(tree, kernel, dtype, window=window)
            actual = _run_probe(flash, tree, kind, options)
            pairs = zip(actual, expected, strict=True)
            gap = float(torch.stack([(a - e).norm() / e.norm() for a, e in pairs]).max())
            off = f"its results are off by {gap:.1%} on a probe. Reinstall it"
            fault = None if gap <= _PROBE_TOLERANCE else off
        except Exception as error:
            fault = f"it does not run on this GPU and model ({first_line(error)})"
    if fault:
        logger.warning(f"Attention does not run on {kernel_name(kernel)}, because {fault}.")
    return not fault


def _run_probe(
    attention: Attention, tree: PrefixTree, kind: AttentionKind, options: AttentionOptions
) -> list[Tensor]:
    generator, device = torch.Generator().manual_seed(0), tree.positions.device
    query, key, value = (
        torch.randn(1, heads, len(tree.positions), size, generator=generator, device="cpu")
        .to(device)
        .requires_grad_()
        for heads, size in kind.heads
    )
    output = attention(query, key, value, options).float()
    return [output.detach(), *torch.autograd.grad(output.square().sum(), (query, key, value))]
