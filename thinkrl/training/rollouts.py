"""From the `data` and `rollout` sections to what renders the prompts and plays them out."""

from contextlib import closing
from functools import partial

from transformers import PreTrainedTokenizerBase

from thinkrl.data.config import DataConfig
from thinkrl.data.rendering import PromptRenderer
from thinkrl.environments.dialect import Dialect
from thinkrl.environments.multi_turn import MultiTurnRollout
from thinkrl.environments.rollout import Rollout, SingleTurnRollout
from thinkrl.training.config import RolloutConfig
from thinkrl.utils.errors import InputError


def make_rollout(
    tokenizer: PreTrainedTokenizerBase,
    data: DataConfig,
    rollout: RolloutConfig,
    context_length: int | None,
) -> tuple[PromptRenderer, Rollout]:
    """Return the renderer and the rollout. Any environment is checked, and no model is needed."""
    if rollout.environment is None:
        renderer = PromptRenderer(tokenizer, data, context_length, rollout.max_new_tokens)
        return renderer, SingleTurnRollout(tokenizer)
    if data.chat is False:
        raise InputError("data.chat is false, but an environment's turns are chat. Remove it.")
    make = partial(rollout.environment.resolve(), **rollout.environment.model_extra or {})
    with closing(make()) as example:
        dialect = Dialect(tokenizer, example.tools, data.chat_template_options)
    data = data.model_copy(update={"chat": True, "chat_template_options": dialect.options})
    renderer = PromptRenderer(
        tokenizer, data, context_length, rollout.max_new_tokens, guide=dialect.tool_guide
    )
    return renderer, MultiTurnRollout(make, renderer, dialect, rollout.max_turns, context_length)
