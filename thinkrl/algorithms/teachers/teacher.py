"""Having a teacher score the student's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.data.records import Trace
from thinkrl.engine.base import Engine
from thinkrl.models.kernels.divergence import Divergence, TeacherOutput
from thinkrl.models.policies.base import Policy, Quantity, Scores
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.utils.errors import InputError


@runtime_checkable
class TeacherServer(Protocol):
    """A teacher that gives only the log-probs of tokens that it is sent."""

    vocab_size: int

    def prompt_logprobs(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """Return each token's log-prob at temperature 1, with 0 for a sequence's first."""


@dataclass(frozen=True)
class Teacher:
    """A teacher beside its student. Every rank must make the same calls.

    Attributes:
        model: What scores.
        student: The policy that is trained.
        engine: What may have sharded them.
    """

    model: Policy | TeacherServer
    student: Policy
    engine: Engine

    @property
    def has_distribution(self) -> bool:
        """Whether both models' whole distributions can be compared."""
        return isinstance(self.model, CausalPolicy) and isinstance(self.student, CausalPolicy)

    def logprobs(self, batch: Batch, max_tokens: int) -> Tensor:
        """Return the log-probs `[B, T]` of a batch of any size, at the student's positions."""
        rows, model = self._rows(batch), self.model
        if isinstance(model, Policy):
            scores = self.engine.data_parallel.score(
                model, rows, max_tokens, ("logprobs",)
            ).logprobs
        else:
            scores = torch.zeros(rows.shape)
            replies = self.engine.ranks.spread(
                model.prompt_logprobs, rows.sequences(), "asking the teacher"
            )
            for padded, reply in zip(scores, replies, strict=True):
                padded[: len(reply)] = torch.tensor(reply)
        trained = scores.to(batch.device)[rows["loss_mask"].to(batch.device)]
        return trained.new_zeros(batch.shape).index_put((batch["loss_mask"],), trained)

    def compare(self, part: Batch, divergence: Divergence, want: Sequence[Quantity] = ()) -> Scores:
        """Score the student against the teacher, in one pass of each."""
        model, student = self.model, self.student
        if not (isinstance(model, CausalPolicy) and isinstance(student, CausalPolicy)):
            raise InputError(
                "A divergence needs both models' logits, which a server does not give. Load the "
                "teacher by its name, or use teacher_logprobs."
            )
        hidden = model.head_inputs(self._rows(part))
        head = model.output_head(lambda weight: self.engine.whole(weight).to(student.device))
        if head.linear is None and self.engine.in_lockstep:
            raise InputError(
                "A sharded teacher needs a plain linear head. Keep adapters off it, or set "
                "algorithm.sampled_token=true."
            )
        hidden = hidden if head.linear is None else hidden.to(student.device)
        output = TeacherOutput(hidden, head, divergence, bool(part.teacher_prompts))
        return student.score_against(output, part, want)

    @torch.no_grad()
    def kl_by_row(self, batch: Batch, max_tokens: int) -> Tensor:
        """Return `[B]`: KL(student, teacher), summed over each row's trained tokens.

        It is over the whole vocabulary if it can be, and else is estimated from the tokens.
        """
        ranks, batch = self.engine.data_parallel, batch.to(self.student.device)
        if not self.has_distribution:
            own = ranks.score(self.student, batch, max_tokens, ("logprobs",)).logprobs
            return (own - self.logprobs(batch, max_tokens)).sum(1, dtype=torch.float64).cpu()
        share = ranks.split(batch, self.student, max_tokens)

        def passes() -> dict[int, float]:
            sums = [
                self.compare(part, Divergence()).teacher_kl.sum(1) for part, _ in share.of(batch)
            ]
            pairs = zip(share.own, sums, strict=False)
            return {r: kl for rows, kls in pairs for r, kl in zip(rows, kls.tolist(), strict=True)}

        shares = ranks.of_each_share(
            ranks.make_passes(passes, "scoring a batch"), "scoring a batch"
        )
        by_row = {row: kl for own_share in shares for row, kl in own_share.items()}
        return torch.tensor([by_row[row] for row in range(batch.num_rows)], dtype=torch.float64)

    def _rows(self, batch: Batch) -> Batch:
        """Return the rows as the teacher sees them, with none of the student's own columns."""
        temperature = {name: batch[name].cpu() for name in ("temperature",) if name in batch}
        prompts = batch.teacher_prompts or [((), 0)] * batch.num_rows
        # A student whose embeddings are padded further may, very rarely, draw such a row.
        fit = partial(np.minimum, _vocab_size(self.model) - 1)
        traces = []
        for (prompt, start), ids, mask in zip(
            prompts, batch.token_arrays(), batch["loss_mask"].cpu().numpy(), strict=True
        ):
            token_ids: Any = fit(np.concatenate([np.array(prompt, dtype=ids.dtype), ids[start:]]))
            loss_mask: Any = np.concatenate([np.zeros(len(prompt), bool), mask[start : len(ids)]])
            traces.append(Trace(token_ids, loss_mask))
        return Batch.from_traces(traces, **temperature)


def _vocab_size(model: Policy | TeacherServer) -> int:
    if isinstance(model, CausalPolicy):
        return int(model.model.config.get_text_config().vocab_size)
    return 2**31 if isinstance(model, Policy) else model.vocab_size
