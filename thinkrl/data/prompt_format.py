"""How a reward model's or a PRM's prompts were rendered in training, kept with the model.

Read in another format, such a model gives wrong scores and no error. The note is in the tokenizer's
config, because that is saved with a model, with an adapter and with an export alike.
"""

from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.config import DataConfig

_NOTE, _READS_REASONING = "thinkrl_prompt_format", "thinkrl_reads_reasoning"
_KEYS = {"chat", "system_prompt", "chat_template_options", "template_date"}


def note_prompt_format(tokenizer: PreTrainedTokenizerBase, data: DataConfig) -> None:
    """Have the tokenizer save the keys of `data` that decide how a prompt is rendered."""
    tokenizer.init_kwargs[_NOTE] = data.model_dump(mode="json", include=_KEYS)


def prompt_format(tokenizer: PreTrainedTokenizerBase, **given: Any) -> DataConfig:
    """Return the noted keys, if there are any, with those of `given` that are not None on top."""
    noted = tokenizer.init_kwargs.get(_NOTE, {})
    chosen = {key: value for key, value in given.items() if value is not None}
    return DataConfig.parse({**noted, **chosen}, _NOTE)


def note_reasoning(tokenizer: PreTrainedTokenizerBase) -> None:
    """Have the tokenizer save that a reward model was trained with the reasoning included."""
    tokenizer.init_kwargs[_READS_REASONING] = True


def reads_reasoning(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether `note_reasoning` was called for this model."""
    return bool(tokenizer.init_kwargs.get(_READS_REASONING))
