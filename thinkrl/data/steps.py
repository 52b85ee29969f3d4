"""Rendering solutions whose steps are labelled, for a process reward model."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.chat.tokens import encode_within
from thinkrl.data.columns import check_text_or_messages
from thinkrl.data.config import DataConfig
from thinkrl.data.records import Example, Message, Row, Trace
from thinkrl.data.rendering import DroppedRowError, Renderer
from thinkrl.utils.errors import InputError

MATH_SHEPHERD_TAG = "\u043a\u0438"
OPENR_TAG = "\n" * 5

# Not 0, which PRM800K gives to neutral steps, and which the algorithm may be told to accept.
_WRONG = -1.0
_SIGNS = {"+": 1.0, "-": _WRONG}
_FIRST_ERROR_COLUMNS = ("first_error", "mistake_index")

Label = float | None


def encode_steps(
    tokenizer: PreTrainedTokenizerBase,
    prompt_ids: Sequence[int],
    steps: Sequence[str],
    limit: int | None = None,
) -> tuple[list[int], list[int]]:
    """Return what a PRM reads, in training and in scoring, and where it is read for each step.

    Steps are tokenised apart, so that no later step can change the tokens of an earlier one. Far
    beyond `limit` tokens, the rest is left out.
    """
    encode = partial(
        tokenizer.encode, add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    token_ids, ends = list(prompt_ids), []
    for step in steps:
        token_ids += encode_within(encode, limit, f"{step.strip()}\n")
        ends.append(len(token_ids) - 1)
        if limit is not None and len(token_ids) >= 2 * limit:
            break
    return token_ids, ends


class StepRenderer(Renderer[Example]):
    """Renders a prompt and its steps. The loss mask is on the last token of each labelled step.

    `step_rewards` holds the label there: a number as it was given, or -1 for a step called wrong.

    Args:
        max_length: The most tokens in one sequence.
        **_: What the other offline renderers take. Steps are not closed by the chat template.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, max_length: int, **_: Any
    ) -> None:
        super().__init__(tokenizer, config)
        self._max_length = self.max_tokens = max_length

    def find_prompt(self, columns: Mapping[str, Any]) -> str | list[Message]:
        """Return the question, which Math-Shepherd keeps in one text with the steps."""
        return super().find_prompt(_untagged(columns))

    def sources(self, columns: Mapping[str, Any]) -> dict[str, list[str]]:
        labels = ("labels", "label", *_FIRST_ERROR_COLUMNS)
        steps = [name for name in ("steps", "completions", "process") if name in columns]
        own = {"completion": steps[:1], "label": [name for name in labels if name in columns]}
        return super().sources(columns) | own

    def render(self, row: Row) -> Example:
        """Render the row as one sequence."""
        columns = _untagged(row.columns)
        steps = _read_steps(columns)
        labels = _read_labels(columns, len(steps))
        prompt_ids = self.encode_prompt(self.find_prompt(columns), columns).token_ids
        token_ids, ends = encode_steps(self.tokenizer, prompt_ids, steps, self._max_length)
        self.check_length(len(token_ids), self._max_length)
        ends = [end for end in ends if end < self._max_length]
        known = {end: label for end, label in zip(ends, labels, strict=False) if label is not None}
        if not known:
            raise DroppedRowError(f"it has no labelled step within {self._max_length} tokens.")
        step_ids = [0] * len(prompt_ids)
        for number, end in enumerate(ends, 1):
            step_ids += [number] * (end + 1 - len(step_ids))
        positions = range(len(step_ids))
        trace = Trace(
            tuple(token_ids[: len(step_ids)]),
            tuple(position in known for position in positions),
            step_ids=tuple(step_ids),
            step_rewards=tuple(known.get(position, 0.0) for position in positions),
        )
        return Example(row, (trace,), (1.0,))


def _untagged(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Bring OpenR's and Math-Shepherd's rows, whose steps are one text, into the usual form."""
    if "steps" in columns or "completions" in columns:
        return columns
    if isinstance(process := columns.get("process"), str):
        return {**columns, "steps": process.rstrip().split(OPENR_TAG)}
    text, marked = columns.get("input"), columns.get("label")
    if not isinstance(text, str) or not isinstance(marked, str):
        return columns
    *steps, _ = text.split(MATH_SHEPHERD_TAG)
    signs, position = [], -1
    for step in steps:
        position += len(step) + 1
        signs.append(marked[position : position + 1])
    # One such row should not stop a run on a public set of hundreds of thousands.
    if not steps or not set(signs) <= _SIGNS.keys():
        raise DroppedRowError(f"'label' is not 'input' with + or - for each {MATH_SHEPHERD_TAG}.")
    if (first := re.search(r"\sStep 1\b", steps[0])) is None:
        raise DroppedRowError("'input' has no 'Step 1' to show where its question ends.")
    prompt, steps[0] = steps[0][: first.start()], steps[0][first.end() - len("Step 1") :]
    others = {name: value for name, value in columns.items() if name != "input"}
    return {**others, "prompt": prompt, "steps": steps, "labels": signs}


def _read_steps(columns: Mapping[str, Any]) -> list[str]:
    name = next((name for name in ("steps", "completions") if name in columns), None)
    if name is None:
        raise InputError(
            f"no 'steps' among the columns: {', '.join(map(str, columns))}. This algorithm needs "
            "solutions divided into steps. Name your column with data.columns.steps=NAME."
        )
    steps = columns[name]
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise InputError(f"'{name}' must be a list of texts, but is {steps!r:.60}.")
    if not "".join(steps).strip():
        raise DroppedRowError(f"'{name}' is empty.")
    check_text_or_messages("".join(steps), name)
    return steps


def _read_labels(columns: Mapping[str, Any], num_steps: int) -> list[Label]:
    """`label` is a list in OpenR's rows, and the first error in ProcessBench's."""
    listed = "labels" if columns.get("labels") is not None else None
    indexed = next((name for name in _FIRST_ERROR_COLUMNS if name in columns), None)
    if listed is None and indexed is None and "label" in columns:
        is_list = isinstance(columns["label"], list)
        listed, indexed = ("label", None) if is_list else (None, "label")
    if listed is None and indexed is None:
        raise InputError(
            "there is neither 'labels', with one for each step, nor 'first_error'. Name your "
            "column with data.columns.labels=NAME or data.columns.first_error=NAME."
        )
    values = columns[listed] if listed else [None] * num_steps
    if not isinstance(values, list) or len(values) != num_steps:
        raise InputError(
            f"'{listed}' must list one label for each of the {num_steps} steps, but is "
            f"{values!r:.60}. Write null for a step without one."
        )
    labels = [_read_label(value) for value in values]
    if indexed is None:
        return labels
    first_error = _read_index(columns[indexed], indexed, num_steps)
    if first_error is None and any(label is not None and label <= 0 for label in labels):
        # A table gives null to rows that never had the column. This one is not clean.
        return labels
    implied = [1.0] * num_steps if first_error is None else [*[1.0] * first_error, _WRONG]
    for index, label in enumerate(implied):
        if labels[index] is None:
            labels[index] = label
    return labels


def _read_label(value: Any) -> Label:
    if value is None:
        return None
    if isinstance(value, bool):
        return 1.0 if value else _WRONG
    if isinstance(value, str) and value.strip() in _SIGNS:
        return _SIGNS[value.strip()]
    if isinstance(value, int | float) and (0 <= value <= 1 or value == _WRONG):
        return float(value)
    raise InputError(
        f"a step's label is {value!r:.40}. It must be true or false, + or -, a number from 0 to 1, "
        "-1, or null."
    )


def _read_index(value: Any, name: str, num_steps: int) -> int | None:
    if value is None or value == -1:
        return None
    if isinstance(value, bool) or value not in range(num_steps):
        raise InputError(
            f"'{name}' is {value!r:.40}. It must be the index of the first wrong step, from 0 to "
            f"{num_steps - 1}, or null or -1 if none is wrong."
        )
    return int(value)
