"""One completion of a diffusion model: which positions each step fills, and when it is done."""

from collections.abc import Collection
from functools import partial

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from thinkrl.data.records import FinishReason, Trace
from thinkrl.models.diffusion.syntax import SourceText, shallowness
from thinkrl.sampling.sampler import DenoisingConfig, Request
from thinkrl.sampling.token_sampler import SequenceState
from thinkrl.utils.tokenizer import decode

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class Canvas:
    """The `max_new_tokens` positions after a prompt. A token that is written never changes."""

    def __init__(
        self,
        request: Request,
        tokenizer: PreTrainedTokenizerBase,
        mask_token: int,
        stop_tokens: Collection[int],
    ) -> None:
        self.request = request
        self.settings = request.params.denoising or DenoisingConfig()
        # The tokens before the first that is still masked, up to the completion's end.
        self._prefix = SequenceState(request, stop_tokens, partial(decode, tokenizer))
        self.rng = self._prefix.rng
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._tokens = np.full(request.params.max_new_tokens, mask_token, dtype=np.int64)
        self._steps = np.zeros_like(self._tokens)
        self._block_start = self._steps_in_block = 0

    @property
    def finish_reason(self) -> FinishReason | None:
        """It is set as soon as the completion's end, and all before it, are written."""
        return self._prefix.finish_reason

    @property
    def sequence(self) -> list[int]:
        """The prompt and the canvas."""
        return [*self.request.prompt_ids, *self._tokens.tolist()]

    def open_positions(self) -> Integers:
        """Return the positions that need a candidate: a guide reads those of later blocks too."""
        end = None if self.settings.guide else self._block_end
        return np.flatnonzero(self._steps[:end] == 0)

    def weights_by_parser(self, candidates: Integers) -> Floats:
        """Parse the canvas as the candidates would fill it, and return their weights."""
        weights = self._filled_with(candidates).weights()
        return np.append(weights, np.ones(len(self._tokens) - len(weights)))[self.open_positions()]

    def weights_by_ranks(self, candidates: Integers, ranks: Floats, margin: float) -> Floats:
        """Return the same with the dense order of the rank head's values in place of depths."""
        code = np.flatnonzero(self._filled_with(candidates).is_code())
        chosen = np.flatnonzero(np.isin(self.open_positions(), code))
        weights = np.ones(len(candidates))
        if len(chosen):
            chosen = chosen[ranks[chosen].argsort()]
            gaps = np.diff(ranks[chosen], prepend=-np.inf)
            weights[chosen] = shallowness((gaps > margin).cumsum())
        return weights

    def commit(self, candidates: Integers, probs: Floats, scores: Floats) -> None:
        """Make one step. The arguments describe the `open_positions`; high scores go first."""
        settings, positions = self.settings, self.open_positions()
        noise = self.rng.gumbel(size=len(scores))
        scores = (
            noise if settings.order == "random" else scores + settings.order_temperature * noise
        )
        in_block = np.flatnonzero(positions < self._block_end)
        self._steps_in_block += 1
        quota = len(in_block) - self._num_left_by_schedule()
        chosen = in_block[(-scores[in_block]).argsort(kind="stable")[:quota]]
        if settings.threshold is not None:
            chosen = chosen[(probs[chosen] >= settings.threshold) | (chosen == chosen[0])]
        self._tokens[positions[chosen]] = candidates[chosen]
        self._steps[positions[chosen]] = self._steps.max() + 1
        if len(chosen) == len(in_block):
            self._block_start, self._steps_in_block = self._block_end, 0
        while self.finish_reason is None and self._steps[end := len(self._prefix.tokens)]:
            self._prefix.append(int(self._tokens[end]), logprob=0.0)

    def to_trace(self, filler: int, policy_version: int) -> Trace:
        """Return the whole canvas. What was still masked at the completion's end gets `filler`."""
        prompt, is_written = self.request.prompt_ids, self._steps > 0
        steps = np.where(is_written, self._steps, self._steps.max() + 1)
        length = len(self._prefix.tokens)
        return Trace(
            token_ids=(*prompt, *np.where(is_written, self._tokens, filler).tolist()),
            loss_mask=(False,) * len(prompt) + tuple(i < length for i in range(len(steps))),
            policy_version=policy_version,
            finish_reason=self.finish_reason,
            commit_steps=(0,) * len(prompt) + tuple(steps.tolist()),
        )

    @property
    def _block_end(self) -> int:
        size = len(self._tokens)
        return min(size, self._block_start + (self.settings.block_length or size))

    def _num_left_by_schedule(self) -> int:
        """Blocks share the steps by length, and a block's first steps take any odd tokens."""
        size, start, end = len(self._tokens), self._block_start, self._block_end
        total = min(size, self.settings.steps or (1 if self.settings.threshold else size))
        each, odd = divmod(end - start, max(1, total * end // size - total * start // size))
        done = each * self._steps_in_block + min(self._steps_in_block, odd)
        return max(0, end - start - done)

    def _filled_with(self, candidates: Integers) -> SourceText:
        filled = self._tokens.copy()
        filled[self.open_positions()] = candidates
        tokens = filled.tolist()
        end = next((i for i, token in enumerate(tokens) if token in self._stop_tokens), None)
        return SourceText(self._tokenizer, tokens[:end], self.settings.language)
