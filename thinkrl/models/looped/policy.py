"""A looped model as a policy."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.config import LoopedConfig
from thinkrl.models.patching import overridden
from thinkrl.models.policies.base import ActivationBytes, Quantity, Scores
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.transformer import before_trained_tokens

# An adapter has no config.json of its own to hold the depth and the exit rule it was trained with.
ADAPTER_SETTINGS = "looped.json"


class LoopedPolicy(CausalPolicy):
    """A `CausalPolicy` that also gives `loop_logprobs` and `exit_probs`.

    Its other quantities are those of the distribution that it samples from, under its exit rule.
    The arguments are those of `TransformerPolicy`.
    """

    _loop_states: Sequence[Tensor] = ()

    @property
    def depth(self) -> int:
        """How many times the layers run."""
        return int(self.model.config.depth)

    @property
    def activation_bytes(self) -> ActivationBytes:
        """Every loop keeps activations of its own.

        :meta private:
        """
        stored, checkpoints, layer = super().activation_bytes
        return ActivationBytes(stored * self.depth, checkpoints * self.depth, layer)

    def score(self, batch: Batch, want: Sequence[Quantity] = ("logprobs",)) -> Scores:
        # The final norm ends every loop, on either path.
        norm, states = self.transformer.base_model.norm, list[Tensor]()
        with (
            overridden([(self, "_loop_states", states)]),
            norm.register_forward_hook(lambda _, __, output: states.append(output)),
        ):
            return super().score(batch, want)

    def save_pretrained(self, folder: str | Path) -> None:
        super().save_pretrained(folder)
        if self.is_adapted:
            settings = LoopedConfig(depth=self.depth, exit=self.model.config.exit_rule)
            Path(folder, ADAPTER_SETTINGS).write_text(settings.model_dump_json(), encoding="utf-8")

    def _score_packed(
        self, batch: Batch, tree: PrefixTree, hidden: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        scores = super()._score_packed(batch, tree, hidden, want)
        if "loop_logprobs" not in want and "exit_probs" not in want:
            return scores
        parents = before_trained_tokens(tree.nodes, batch)
        states = torch.stack([state[0].index_select(0, parents) for state in self._loop_states], 1)
        return scores | self._read_loops(states, batch, want)

    def _score_plain(self, batch: Batch, want: Sequence[Quantity]) -> dict[Quantity, Tensor]:
        scores = super()._score_plain(batch, want)
        if "loop_logprobs" not in want and "exit_probs" not in want:
            return scores
        # An adapter's virtual tokens may come first.
        states = torch.stack(tuple(self._loop_states), 2)[:, -batch["input_ids"].shape[1] :]
        return scores | self._read_loops(before_trained_tokens(states, batch), batch, want)

    def _read_loops(
        self, states: Tensor, batch: Batch, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        """Return the quantities of each loop from the trained tokens' `[N, loops, hidden]`."""
        scores: dict[Quantity, Tensor] = {}
        if "loop_logprobs" in want:
            targets = batch["input_ids"][batch["loss_mask"]].repeat_interleave(self.depth)
            logprobs = self._read(states.flatten(0, 1), targets, batch, ("logprobs",))["logprobs"]
            scores["loop_logprobs"] = logprobs.view(states.shape[:2])
        if "exit_probs" in want:
            scores["exit_probs"] = self.transformer.base_model.exit_probs(states)
        return scores
