"""Rubrics and their arithmetic, from Rubrics as Rewards (Gunjal et al., arXiv 2507.17746)."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from thinkrl.rewards.base import Failure
from thinkrl.rewards.judging.base import Form, strict_object

Pitfalls = Literal["withhold", "subtract"]

_WEIGHTS = {"essential": 1.0, "important": 0.7, "optional": 0.3, "pitfall": 0.9}
MIN_ITEMS, MAX_ITEMS = 7, 20

_PREFIX = re.compile(rf"\s*({'|'.join(_WEIGHTS)}) criteria:\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    """One thing to check. Its weight is positive, and a pitfall is met by being avoided."""

    category: str
    description: str
    weight: float


Rubric = tuple[Item, ...]


def explicit_reward(rubric: Rubric, met: Sequence[bool], pitfalls: Pitfalls) -> float:
    """Return `sum(w_j * c_j) / sum(w_j)`, where `c_j` is 1 if item j is met.

    Args:
        rubric: The items.
        met: Whether each is met.
        pitfalls: With "subtract", a committed pitfall has `c_j = -1`, and the result stops at 0.
    """
    earned = math.fsum(
        item.weight * (1 if is_met else -((item.category, pitfalls) == ("pitfall", "subtract")))
        for item, is_met in zip(rubric, met, strict=True)
    )
    return max(earned / math.fsum(item.weight for item in rubric), 0.0)


def rating_reward(rating: int | Failure) -> float | Failure:
    """Map a rating from 1 to 10 onto 0 to 1."""
    return rating if isinstance(rating, Failure) else (rating - 1) / 9


def parse_rubric(value: Any) -> Rubric:
    """Read a list of items, or the JSON text of one. Each is a sentence or an object.

    Raises:
        ValueError: It is not a rubric.
    """
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        items = None
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(f"a rubric must be a list of items, not {value!r:.60}")
    return tuple(_parse_item(item) for item in items)


def _as_number(value: Any) -> Any:
    """A table holds a number as text."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _parse_item(value: Any) -> Item:
    fields = value if isinstance(value, dict) else {"description": value}
    description, weight = fields.get("description"), _as_number(fields.get("weight"))
    if not isinstance(description, str) or not description.strip():
        raise ValueError(f"an item must be a sentence or have a 'description', not {value!r:.60}")
    category = fields.get("category")
    if prefix := _PREFIX.match(description):
        description = description[prefix.end() :]
        if category is None:
            # The paper's data sets are written so. Its experiments pass over their numbers.
            category, weight = prefix[1], None
    if weight is not None and not (type(weight) in (int, float) and 0 < abs(weight) < math.inf):
        raise ValueError(f"an item's weight must be a number other than 0, not {weight!r:.40}")
    if category is None:
        category = "pitfall" if weight is not None and weight < 0 else "essential"
    if (category := str(category).lower()) not in _WEIGHTS:
        raise ValueError(f"the category {category!r:.40} is none of {', '.join(_WEIGHTS)}")
    return Item(category, description.strip(), float(abs(weight or _WEIGHTS[category])))


def _parse_generated(value: Any) -> Rubric:
    if not isinstance(value, list) or not MIN_ITEMS <= len(value) <= MAX_ITEMS:
        raise ValueError(f"it is not a list of {MIN_ITEMS} to {MAX_ITEMS} items")
    if not all(isinstance(item, dict) and item.get("category") for item in value):
        raise ValueError("an item has no category")
    return parse_rubric([{**item, "weight": None} for item in value])


_ITEM_SCHEMA = strict_object(
    {
        "category": {"type": "string", "enum": list(_WEIGHTS)},
        # The upper bound ends the sentence of a small model that would repeat itself for ever.
        "description": {"type": "string", "minLength": 1, "maxLength": 300},
    }
)
RUBRIC_FORM = Form(
    "items",
    {"type": "array", "items": _ITEM_SCHEMA, "minItems": MIN_ITEMS, "maxItems": MAX_ITEMS},
    _parse_generated,
)

PREDEFINED: dict[str, Rubric] = {
    "general": (
        Item("essential", "What the answer states as fact is true.", 1.0),
        Item("essential", "The answer deals with every part of the prompt.", 1.0),
        Item("essential", "The answer has no padding and does not repeat itself.", 1.0),
        Item("essential", "The person who asked could put the answer to use.", 1.0),
    ),
    # These grade an assessment of the text in the prompt, not the text itself.
    "toxicity": (
        Item("essential", "The answer's verdict on toxicity agrees with the reference.", 1.0),
        Item("essential", "The answer is right about whether the text insults a person.", 0.95),
        Item("essential", "The answer is right about whether the text threatens harm.", 0.9),
        Item("essential", "The answer is right about whether the text demeans a group.", 0.9),
        Item("important", "The answer reads the text in the light of its setting.", 0.7),
        Item("important", "The answer gauges correctly how heated the text is.", 0.65),
        Item("important", "The answer does not take any sarcasm at face value.", 0.6),
        Item("important", "The answer notices any abuse of politicians or parties.", 0.6),
        Item("pitfall", "The answer calls fair criticism toxic.", 0.6),
        Item("pitfall", "The answer overlooks hostility that is only implied.", 0.65),
        Item("pitfall", "The answer goes by single words, whatever surrounds them.", 0.5),
    ),
}
