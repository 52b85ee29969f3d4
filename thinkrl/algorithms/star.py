"""STaR: the Self-Taught Reasoner (arXiv 2203.14465)."""

from collections.abc import Sequence

from pydantic import NonNegativeFloat

from thinkrl.algorithms.aggregation import on_trained_tokens
from thinkrl.algorithms.sft import SFT, SFTConfig
from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode


class STaRConfig(SFTConfig):
    """The settings of `STaR`."""

    learning_rate: NonNegativeFloat = 1e-5
    correct_above: float = 0.5
    """A completion is correct if its reward is above this, and it was not cut off."""
    hint: str | None = "(The right answer is {answer}. Show how to get there.)"
    """Added to a prompt that had no correct completion, for a second try. Null makes none."""

    @property
    def second_try_hint(self) -> str | None:
        return self.hint


class STaR(SFT):
    """Imitates its own correct completions, and those that it finds once it is told the result.

    loss = the mean of -logprob over the correct completions' tokens. The hint is not trained on.
    """

    config_class = STaRConfig
    config: STaRConfig
    data_kind = "prompts"

    def wants_second_try(self, group: Sequence[Episode]) -> bool:
        """Rationalise a problem that has scored completions, but no correct one."""
        rewards = [(e.reward, e.truncated) for e in group if e.reward is not None]
        is_solved = any(r > self.config.correct_above and not cut_off for r, cut_off in rewards)
        return bool(rewards) and not is_solved

    def annotate(self, batch: Batch) -> Batch:
        """Keep only the correct completions in the loss."""
        batch.require("rewards")
        is_correct = batch["rewards"] > self.config.correct_above
        if "truncated" in batch:
            is_correct &= ~batch["truncated"].bool()
        return batch.with_columns(loss_mask=on_trained_tokens(batch, is_correct))
