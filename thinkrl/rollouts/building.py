"""From the `data` and `rollout` sections to what renders the prompts and plays them out."""

from dataclasses import dataclass
from functools import partial

from transformers import PreTrainedTokenizerBase

from thinkrl.data.config import DataConfig
from thinkrl.data.processor import Processor
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Task
from thinkrl.rewards.steps.base import StepScorer
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.rollouts.base import Rollout, SingleTurnRollout
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.rollouts.multi_turn import MultiTurnRollout
from thinkrl.rollouts.stepwise import HintedRollout, StepScoredRollout, TreeRollout
from thinkrl.rollouts.thinking import BudgetedRollout
from thinkrl.utils.errors import InputError


def make_rollout(
    tokenizer: PreTrainedTokenizerBase,
    data: DataConfig,
    rollout: RolloutConfig,
    context_length: int | None,
    processor: Processor | None = None,
) -> tuple[PromptRenderer, Rollout]:
    """Return the renderer and the rollout. Any environment is checked, and no model is needed."""
    renderer, play = _plain_rollout(tokenizer, data, rollout, context_length, processor)
    if rollout.thinking_budget is not None:
        play = BudgetedRollout(play, tokenizer, rollout.thinking_budget, rollout.max_new_tokens)
    return renderer, play


@dataclass(frozen=True)
class Rollouts:
    """How a run plays its tasks: to train on, to evaluate, and for any second tries."""

    train: Rollout
    evaluate: Rollout
    second_try: HintedRollout | None = None
    scorer: StepScorer | None = None

    @classmethod
    def of_run(
        cls,
        rollout: RolloutConfig,
        renderer: PromptRenderer,
        plain: Rollout,
        hint: str | None,
        step_scorer: StepScorerConfig | None,
    ) -> "Rollouts":
        """Add to the plain rollout what only training needs."""
        tokenizer = renderer.tokenizer
        train, scorer = plain, None if step_scorer is None else step_scorer.build()
        if rollout.tree_width is not None:
            train = TreeRollout(tokenizer, rollout.step_separator, rollout.tree_width)
        if scorer is not None:
            train = StepScoredRollout(train, scorer, tokenizer, rollout.step_separator)
        return cls(
            train, plain, None if hint is None else HintedRollout(plain, renderer, hint), scorer
        )

    def check(self, task: Task) -> None:
        """Raise an `InputError` if the task could not be played."""
        if self.second_try is not None:
            self.second_try.hinted(task)
        if self.scorer is not None:
            self.scorer.check(task)

    def close(self) -> None:
        """Close any step scorer."""
        if self.scorer is not None:
            self.scorer.close()


def _plain_rollout(
    tokenizer: PreTrainedTokenizerBase,
    data: DataConfig,
    rollout: RolloutConfig,
    context_length: int | None,
    processor: Processor | None,
) -> tuple[PromptRenderer, Rollout]:
    render = partial(
        PromptRenderer,
        tokenizer,
        context_length=context_length,
        max_new_tokens=rollout.max_new_tokens,
        processor=processor,
    )
    if rollout.environment is None:
        return (renderer := render(data)), SingleTurnRollout(renderer)
    if data.chat is False:
        raise InputError("data.chat is false, but an environment's turns are chat. Remove it.")
    make = partial(rollout.environment.resolve(), **rollout.environment.model_extra or {})
    tools = rollout.environment.read_tools()
    renderer = render(data.model_copy(update={"chat": True}), tools=tools)
    deadline = rollout.environment.deadline
    return renderer, MultiTurnRollout(make, renderer, rollout.max_turns, context_length, deadline)
