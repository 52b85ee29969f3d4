"""Past `data.check_rows`, only some rows are tokenised before the run."""

import tracemalloc

import pytest

from tests import tiny
from thinkrl import InputError
from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row
from thinkrl.data.splits import held_in_rows, open_splits
from thinkrl.data.steps import MATH_SHEPHERD_TAG, StepRenderer
from thinkrl.data.survey import Survey

TOKENIZER = tiny.make_tokenizer()
ROWS = [{"prompt": str(number), "task": "sum"} for number in range(1000, 1400)]


@pytest.fixture
def open_rows(tmp_path):
    def opener(rows, **settings):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        config = DataConfig(**{"train": path, "check_rows": 20, "eval_rows": 5, **settings})
        renderer, checked = PromptRenderer(TOKENIZER, config, 40, 8), []
        splits = open_splits(config, renderer, 3, checked.append)
        return splits, prompts_of(checked), held_in_rows(config, renderer)

    return opener


def prompts_of(tasks):
    return [task.row.columns["prompt"] for task in tasks]


def test_the_rows_that_come_first_are_checked_and_the_run_is_the_same(open_rows):
    (some, checked, held_in), (every, all_checked, _) = (
        open_rows(ROWS, check_rows=count) for count in (20, None)
    )
    assert len(set(checked)) < 100 < len(set(all_checked)) == 400
    taken = prompts_of(some.train.take(395))
    assert set(taken[:20]) <= set(checked)
    assert taken == prompts_of(every.train.take(395))
    assert prompts_of(some.eval) == prompts_of(every.eval)
    assert some.train.state_dict() == every.train.state_dict()
    assert [row.columns["prompt"] for row in held_in] == sorted(taken)


@pytest.mark.parametrize("odd", [{"task": "add"}, {"task": None}, {"task": ""}, {"x": 1}, {}])
def test_a_row_of_a_rare_kind_is_checked(open_rows, odd):
    rows = [*ROWS[:300], {"prompt": "7", **odd}, *ROWS[300:]]
    assert "7" in open_rows(rows, shuffle=False, eval=None)[1]


@pytest.mark.parametrize(("prompt", "message"), [("7" * 30, "too long"), (" ", "is empty")])
def test_a_fault_far_down_is_found_before_the_run(open_rows, prompt, message):
    with pytest.raises(InputError, match=f"line 301: .*{message}"):
        open_rows([*ROWS[:300], {"prompt": prompt, "task": "sum"}, *ROWS[300:]], shuffle=False)


def test_rows_that_were_not_checked_are_counted_when_they_are_dropped(open_rows):
    rows = [{"prompt": f"{n}{'0' * 30 * (n % 4 == 0)}"} for n in range(101)]
    loader = open_rows(rows, overlong="drop", shuffle=False, eval=None)[0].train
    assert prompts_of(loader.take(75)) == [str(n) for n in range(100) if n % 4]
    assert loader.num_dropped == 25


def test_a_row_to_drop_whose_prompt_cannot_be_found_stops_nothing(tmp_path, caplog):
    good = {"input": f"q Step 1: a {MATH_SHEPHERD_TAG}", "label": "q Step 1: a +"}
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [good] * 3 + [{"input": "q", "label": "q"}])
    config = DataConfig(train=path, eval=None, check_rows=2)
    assert len(open_splits(config, StepRenderer(TOKENIZER, config, 99), 0).train.take(4)) == 4
    assert "Dropped 1 rows" in caplog.text


def test_rows_are_held_compactly_and_come_back_as_they_were(tmp_path):
    def rows():
        for n in range(3000):
            yield Row({"prompt": f"{n}+1", "gold": [n, 0.5, b"x"]}, f"line {n}", tmp_path)

    def size_of(make):
        tracemalloc.start()
        kept, (size, _) = make(), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return kept, size

    plain, plain_size = size_of(lambda: list(rows()))
    survey, packed_size = size_of(lambda: Survey((row, row.place) for row in rows()))
    assert list(survey.rows) == plain
    assert packed_size < plain_size / 3

    own = [Row({"verify": lambda answer: True}, "a"), Row({"verify": object()}, "b"), plain[0]]
    assert list(Survey((row, row.place) for row in own).rows) == own
