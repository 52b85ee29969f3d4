"""Which of a classifier's outputs is the reward."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from thinkrl.models.loading.source import ModelSource
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

_GOOD = "safe|harmless|benign|helpful|good|correct|acceptable|chosen|preferred|positive|polite"
_BAD = (
    "toxic|toxicity|harmful|hate|hateful|offensive|abusive|nsfw|spam|bad|wrong|rejected|negative"
    "|injection|jailbreak"
)
_NOT = "(?:not|non|no|un|in|im)"
_WANTED = re.compile(f"{_GOOD}|{_NOT}(?:{_BAD})")
_UNWANTED = re.compile(f"{_BAD}|{_NOT}(?:{_GOOD})")


class LabelScore(NamedTuple):
    """Turns a classifier's logits into scores.

    Attributes:
        column: The rewarded label's place among the logits.
        is_logit: The score is the logit, and not the probability.
        is_exclusive: Just one label holds for a text, so the probabilities add up to 1.
    """

    column: int
    is_logit: bool
    is_exclusive: bool

    @classmethod
    def choose(
        cls, source: ModelSource, label: str | None, index: int | None, output: str | None
    ) -> Self:
        """Choose by a model's config and the reward's options.

        Raises:
            InputError: The options name no label of the model, and none is evident.
        """
        config = source.architecture
        # An adapter's head has one output, whatever the config of its base model says.
        count = 1 if source.head_kind == "scalar" else config.num_labels
        labels: dict[Any, str] = config.id2label or {}
        names = [str(labels.get(number, f"LABEL_{number}")) for number in range(count)]
        if label is not None and index is not None:
            raise InputError("set its option 'label' or 'class_index', and not both.")
        if index is not None and index >= len(names):
            raise InputError(f"class_index must be below {len(names)}.")
        if index is None:
            index = _evident(names) if label is None else _named(names, label)
        kind = config.problem_type
        is_score = len(names) == 1 or kind == "regression"
        is_logit = is_score if output is None else output == "logit"
        if len(names) > 1:
            logger.info(
                f"reward_model gives the {'logit' if is_logit else 'probability'} of "
                f"'{names[index]}', of the labels {_listed(names)}."
            )
        return cls(index, is_logit, not is_score and kind != "multi_label_classification")

    def of(self, logits: Tensor) -> Tensor:
        """Return the scores `[rows]` of logits `[rows, labels]`."""
        logits = logits.float()
        if not self.is_logit:
            logits = logits.softmax(1) if self.is_exclusive else logits.sigmoid()
        return logits[:, self.column]


def _named(names: Sequence[str], label: str) -> int:
    for spell in (str, _plain):
        found = [index for index, name in enumerate(names) if spell(name) == spell(label)]
        if len(found) == 1:
            return found[0]
    raise InputError(f"'{label}' names no one label of its model, which has {_listed(names)}.")


def _evident(names: Sequence[str]) -> int:
    wanted = [index for index, name in enumerate(names) if _WANTED.fullmatch(_plain(name))]
    unwanted = [index for index, name in enumerate(names) if _UNWANTED.fullmatch(_plain(name))]
    if len(names) == 1 and not unwanted:
        return 0
    # Beside a label that is neither, as in "good" and "excellent", the best one is not evident.
    neutral = [index for index, name in enumerate(names) if _plain(name) in ("neutral", "normal")]
    best = wanted or neutral
    if len(best) == 1 and unwanted and len({*best, *unwanted, *neutral}) == len(names):
        return best[0]
    raise InputError(
        f"it is not evident which label of its model to reward: {_listed(names)}. Name one with "
        "the reward's option 'label'. To penalise that label, also give it a negative weight."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:30]) + (", ..." if len(names) > 30 else "")
