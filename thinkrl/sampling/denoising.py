"""Sampling from a masked diffusion model, in the trainer's own process."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from thinkrl.data.records import Trace
from thinkrl.models.attention.packing import split_as_rectangles
from thinkrl.models.diffusion.policy import DiffusionPolicy
from thinkrl.models.kernels.head import at_least_float32
from thinkrl.sampling.denoising_canvas import Canvas
from thinkrl.sampling.in_process import InProcessSampler
from thinkrl.sampling.sampler import Request, SamplingParams, refuse_images
from thinkrl.sampling.token_sampler import NOT_FINITE, invert_cumulative, reshape_logits
from thinkrl.utils.errors import ThinkRLError

_LOGITS_AT_A_TIME = 2**25


class DenoisingSampler(InProcessSampler[DiffusionPolicy]):
    """A `Sampler` that fills a canvas of masks, as each request's `denoising` settings say.

    A step is one forward pass. It draws a candidate for each open position, and keeps the best.
    Finished rows leave, and waiting ones take their place.

    Args:
        policy: The model.
        tokenizer: Its tokenizer.
        stop_tokens: The ids that end a completion, in place of those that the model declares.
        max_concurrent: The most completions in flight. By default it suits the device.
        max_tokens: The most tokens in one forward pass. Likewise.
    """

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        """See `Sampler.sample`. The traces have `commit_steps`, and no `sampler_logprobs`."""
        self._check(requests)
        refuse_images(requests)
        mask = self._policy.mask_token
        canvases = [Canvas(r, self._tokenizer, mask, self._stop_tokens) for r in requests]
        alike: dict[SamplingParams, list[Canvas]] = {}
        for canvas in canvases:
            alike.setdefault(canvas.request.params, []).append(canvas)
        with torch.no_grad(), self._policy.running():
            for group in alike.values():
                self._fill(group)
        filler = next(iter(self._policy.end_tokens), mask)
        return [canvas.to_trace(filler, self._version) for canvas in canvases]

    def rehearse(self, request: Request, num_prompts: int, group_size: int) -> int:
        """See `LocalSampler.rehearse`. Every step takes the memory of the first.

        :meta private:
        """
        mask, count = self._policy.mask_token, min(self._max_concurrent, num_prompts * group_size)
        canvas = partial(Canvas, request, self._tokenizer, mask, self._stop_tokens)
        part, *_ = split_as_rectangles([[canvas().sequence]] * count, self._max_tokens)
        with torch.no_grad(), self._policy.running():
            self._step([canvas() for _ in part])
        return count

    def _configs_with_stop_tokens(self) -> list[Any]:
        return [self._policy.model.config, *super()._configs_with_stop_tokens()]

    def _fill(self, canvases: Sequence[Canvas]) -> None:
        waiting, live = iter(canvases), list[Canvas]()
        while live := [*live, *islice(waiting, self._max_concurrent - len(live))]:
            for part in split_as_rectangles([[c.sequence] for c in live], self._max_tokens):
                self._step([live[index] for index in part])
            live = [canvas for canvas in live if canvas.finish_reason is None]

    def _step(self, canvases: Sequence[Canvas]) -> None:
        policy, guide = self._policy, canvases[0].settings.guide
        hidden, seen = self._run_trunk(canvases)
        counts = [len(canvas.open_positions()) for canvas in canvases]
        uniforms = np.concatenate([c.rng.random(n) for c, n in zip(canvases, counts, strict=True)])
        rows = torch.repeat_interleave(torch.tensor(counts, device=seen.device))
        columns = hidden, torch.as_tensor(uniforms, device=hidden.device), rows
        size = max(1, _LOGITS_AT_A_TIME // policy.model.config.vocab_size)
        drawn = torch.cat(
            [
                self._draw(states, numbers, seen, own_rows, canvases[0])
                for states, numbers, own_rows in zip(*(c.split(size) for c in columns), strict=True)
            ]
        ).cpu()
        if drawn.isnan().any():
            raise ThinkRLError(NOT_FINITE)
        ranks = policy.ranks(hidden).cpu() if guide == "rank_head" else torch.zeros(len(drawn))
        table = torch.column_stack([drawn, ranks.double()]).numpy()
        for canvas, own in zip(canvases, np.split(table, np.cumsum(counts)[:-1]), strict=True):
            candidates, (probs, scores, values) = own[:, 0].astype(np.int64), own[:, 1:].T
            if guide is not None:
                weights = (
                    canvas.weights_by_parser(candidates)
                    if guide == "parser"
                    else canvas.weights_by_ranks(
                        candidates, values, policy.model.config.rank_margin
                    )
                )
                scores = scores.mean() + weights * (scores - scores.mean())
            canvas.commit(candidates, probs, scores)

    def _run_trunk(self, canvases: Sequence[Canvas]) -> tuple[Tensor, Tensor]:
        """Return the states `[N, hidden]` of the open positions, and the rows `[B, T]`."""
        sequences = [torch.tensor(canvas.sequence) for canvas in canvases]
        input_ids = pad_sequence(sequences, batch_first=True, padding_value=self._policy.mask_token)
        is_real, is_open = np.zeros((2, *input_ids.shape), dtype=bool)
        for row, canvas in enumerate(canvases):
            is_real[row, : len(sequences[row])] = True
            is_open[row, len(canvas.request.prompt_ids) + canvas.open_positions()] = True
        input_ids, attention_mask, at = (
            torch.as_tensor(column, device=self._policy.device)
            for column in (input_ids, is_real, is_open)
        )
        return self._policy.predicting_states(input_ids, attention_mask, at), input_ids

    def _draw(
        self, hidden: Tensor, uniforms: Tensor, seen: Tensor, rows: Tensor, example: Canvas
    ) -> Tensor:
        """Return `[N, 3]` in float64: each candidate, its probability and its score."""
        params, order = example.request.params, example.settings.order
        logits = at_least_float32(self._policy.head(hidden)).to(seen.device)
        logits[:, self._policy.mask_token] = -torch.inf
        repeats = None if params.repetition_penalty == 1 else seen[rows]
        logprobs = reshape_logits(logits, repeats, params).log_softmax(-1)
        if params.temperature == 0:
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            tokens = invert_cumulative(logprobs, uniforms[:, None].to(logprobs.device))
        scores = probs = logprobs.gather(1, tokens)[:, 0].exp()
        if order == "margin":
            best, second = logprobs.topk(2).values.exp().unbind(1)
            scores = best - second
        elif order == "entropy":
            scores = -torch.special.entr(logprobs.exp()).sum(-1)
        return torch.column_stack([column.double() for column in (tokens, probs, scores)])
