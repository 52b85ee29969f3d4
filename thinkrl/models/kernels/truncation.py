"""Min-p, top-k and top-p. The sampler and the trainer share them, and so agree on the policy."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Truncation(NamedTuple):
    """Which tokens may be drawn, in vLLM's order. By default, all. `SamplingParams` has each."""

    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def is_on(self) -> bool:
        """Whether any token may be ruled out."""
        return self != WHOLE

    def __call__(self, logits: Tensor, keep: Tensor | None = None) -> Tensor:
        """Return `[N, vocabulary]` with minus infinity for each token that is ruled out.

        Args:
            logits: After the temperature.
            keep: `[N]`, the tokens that were drawn. Rounding, or an update since they were, must
                not give them a probability of 0.
        """
        if not self.is_on:
            return logits
        is_out = logits < self._least_kept(logits.detach())
        if keep is not None:
            is_out = is_out.scatter(1, keep[:, None], False)
        return logits.masked_fill(is_out, -torch.inf)

    def _least_kept(self, logits: Tensor) -> Tensor:
        least = logits.amax(1, keepdim=True) + (math.log(self.min_p) if self.min_p else -math.inf)
        if 0 < self.top_k < logits.shape[1]:
            least = least.maximum(logits.topk(self.top_k).values[:, -1:])
        if self.top_p == 1 or not len(logits):
            return least
        probs = logits.masked_fill(logits < least, -torch.inf).softmax(1)
        top, tokens = probs.topk(_num_to_sort(probs, self.top_p))
        num_kept = (top.cumsum(1) - top < self.top_p).sum(1, keepdim=True).clamp(min=1)
        return least.maximum(logits.gather(1, tokens.gather(1, num_kept - 1)))


WHOLE = Truncation()


def _num_to_sort(probs: Tensor, top_p: float) -> int:
    """The rarest tokens add up to less than 1 - top_p. On a GPU, counting them would wait."""
    if not probs.is_cpu:
        return probs.shape[1]
    return max(1, int((probs >= (1 - top_p) / probs.shape[1]).sum(1).max()))
