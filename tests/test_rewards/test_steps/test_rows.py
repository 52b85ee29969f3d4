"""Each form of row with labelled steps."""

import pytest

from tests.test_rewards.test_steps.helpers import TOKENIZER, render
from thinkrl.data.config import DataConfig
from thinkrl.data.records import Row
from thinkrl.data.rendering import DroppedRowError
from thinkrl.data.steps import StepRenderer
from thinkrl.utils.errors import InputError

TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
ROW = {"prompt": "q", "steps": ["a", "b", "c"]}


def shepherd(text, signs):
    return {"input": text.format(*[TAG] * len(signs)), "label": text.format(*signs), "task": "x"}


def read(columns, **settings):
    """The text, and the label of each trained step by its number."""
    (trace,) = render(columns, **settings).traces
    marks = zip(trace.step_ids, trace.step_rewards, trace.loss_mask, strict=True)
    return TOKENIZER.decode(trace.token_ids), {n: label for n, label, own in marks if own}


def test_a_label_sits_on_the_newline_that_ends_its_step():
    row = {"prompt": "q", "steps": [" ab\n\n", "", "c\nd"], "labels": [0.25, None, 1]}
    (trace,) = render(row, chat=False).traces
    assert TOKENIZER.decode(trace.token_ids) == "<bos>qab\n\nc\nd\n"
    assert trace.step_ids == (0, 0, 1, 1, 1, 2, 3, 3, 3, 3)
    assert trace.loss_mask == (0, 0, 0, 0, 1, 0, 0, 0, 0, 1)
    assert trace.step_rewards == (0, 0, 0, 0, 0.25, 0, 0, 0, 0, 1)


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({**ROW, "labels": [1, 0, -1]}, {1: 1, 2: 0, 3: -1}),
        ({**ROW, "first_error": 0}, {1: -1}),
        ({**ROW, "first_error": -1, "labels": None}, {1: 1, 2: 1, 3: 1}),
        ({**ROW, "mistake_index": None}, {1: 1, 2: 1, 3: 1}),
        ({**ROW, "mistake_index": 1.0}, {1: 1, 2: -1}),
        ({**ROW, "labels": [None, 0.5, None], "first_error": 2}, {1: 1, 2: 0.5, 3: -1}),
        ({**ROW, "labels": [0, None, 0], "first_error": 0}, {1: 0, 3: 0}),
        ({**ROW, "labels": [None, 0, None], "first_error": None}, {2: 0}),
        ({"problem": "q", "steps": ROW["steps"], "label": 1}, {1: 1, 2: -1}),
        (
            {"prompt": "q", "completions": ROW["steps"], "labels": [True, False, None]},
            {1: 1, 2: -1},
        ),
        (
            {
                "question": "q",
                "process": "a \n\n\n\n\n b \n\n\n\n\n c \n\n\n\n\n ",
                "label": ["+", "-", "+"],
            },
            {1: 1, 2: -1, 3: 1},
        ),
    ],
)
def test_every_form_gives_the_same_text(columns, labels):
    assert read(columns) == ("<bos>u:q<end>\na:a\nb\nc\n", labels)


def test_math_shepherd_signs_are_read_at_the_tags_and_not_in_the_sums():
    text = "1-2+3? Step 1: 1-2=-1 {}\nStep 2: -1+3=4 {}"
    rows = [shepherd(text, "+-"), shepherd(text.replace("=4", "=2"), "++")]
    expected = "<bos>u:1-2+3?<end>\na:Step 1: 1-2=-1\nStep 2: -1+3=4\n"
    assert read(rows[0]) == (expected, {1: 1, 2: -1})
    renderer = StepRenderer(TOKENIZER, DataConfig(), 100)
    assert {renderer.identity(Row(row, "")) for row in rows} == {'"1-2+3?"'}


def test_truncation_keeps_whole_steps():
    row = {"prompt": "q", "steps": ["a", "bbb"], "labels": [1, 0]}
    assert read(row, limit=7, chat=False, overlong="truncate") == ("<bos>qa\n", {1: 1})
    assert read(row, limit=8, chat=False)[1] == {1: 1, 2: 0}
    with pytest.raises(InputError, match=r"has 8 tokens.*Raise train\.max_length"):
        render(row, limit=7, chat=False)


@pytest.mark.parametrize(
    ("columns", "message", "is_dropped"),
    [
        ({"prompt": "q", "completion": "a"}, "data.columns.steps=NAME", False),
        ({"prompt": "q", "steps": "a", "labels": [1]}, "list of texts", False),
        (ROW, "neither 'labels'", False),
        ({**ROW, "labels": [1, 1]}, "each of the 3 steps", False),
        ({**ROW, "labels": [1, 1, 2]}, "label is 2", False),
        ({**ROW, "labels": [1, 1, float("nan")]}, "label is nan", False),
        ({**ROW, "first_error": 3}, "from 0 to 2", False),
        ({**ROW, "label": True}, "index of the first wrong step", False),
        ({**ROW, "labels": [None] * 3}, "no labelled step", True),
        ({"prompt": "q", "steps": [], "labels": []}, "is empty", True),
        (shepherd("q Step 1: a {}", "?"), "for each", True),
        (shepherd("q a {}", "+"), "no 'Step 1'", True),
    ],
)
def test_a_faulty_row_is_named(columns, message, is_dropped):
    with pytest.raises(InputError, match=f"row 1: .*{message}") as caught:
        render(columns)
    assert isinstance(caught.value, DroppedRowError) == is_dropped
