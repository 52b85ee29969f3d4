import datasets
import pytest

from tests import tiny
from thinkrl import InputError
from thinkrl.data.columns import fill_template
from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row
from thinkrl.data.split_record import read_split
from thinkrl.data.splits import open_splits


def make_renderer(config, tokenizer=None):
    return PromptRenderer(tokenizer or tiny.make_tokenizer(), config, 40, 8)


@pytest.fixture
def open_rows(tmp_path):
    def opener(prompts, seed=0, **settings):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": p} for p in prompts])
        config = DataConfig(**{"train": path, "eval": None, **settings})
        return open_splits(config, make_renderer(config), seed)

    return opener


def prompts_of(tasks):
    return [task.row.columns["prompt"] for task in tasks]


NUMBERS = [str(number) for number in range(30)]


@pytest.mark.parametrize("settings", [{}, {"streaming": True, "shuffle_buffer": 7}])
def test_each_epoch_is_a_new_order_of_all_the_rows(open_rows, settings):
    loader = open_rows(NUMBERS, **settings).train
    first, second = prompts_of(loader.take(30)), prompts_of(loader.take(30))
    assert sorted(first) == sorted(second) == sorted(NUMBERS)
    assert NUMBERS != first != second
    assert prompts_of(open_rows(NUMBERS, seed=1, **settings).train.take(30)) != first
    assert prompts_of(open_rows(NUMBERS, shuffle=False, **settings).train.take(30)) == NUMBERS


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_restored_loader_goes_on_in_the_same_order(open_rows, streaming, num_workers):
    prompts = [*NUMBERS[:9], "x" * 50, *NUMBERS[9:]]
    settings = {
        "overlong": "drop",
        **({"streaming": True, "shuffle_buffer": 7} if streaming else {}),
    }
    expected = prompts_of(open_rows(prompts, **settings).train.take(70))
    first, second = (open_rows(prompts, num_workers=num_workers, **settings).train for _ in "12")

    taken = first.take(37)
    second.load_state_dict(first.state_dict())

    assert prompts_of(taken + second.take(33)) == expected


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_are_held_out_by_prompt_whatever_the_seed(open_rows, streaming):
    splits = open_rows(NUMBERS * 2, eval="auto", streaming=streaming)
    held_out = prompts_of(splits.eval)
    assert (len(held_out), len(set(held_out))) == (6, 3)
    assert set(prompts_of(splits.train.take(54))) == set(NUMBERS) - set(held_out)
    assert prompts_of(open_rows(NUMBERS * 2, seed=5, eval="auto").eval) == held_out


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("changes", [{"eval_rows": 1}, {"eval_rows": 9}, {"eval": None}])
def test_a_record_keeps_the_training_rows_as_they_were(open_rows, tmp_path, streaming, changes):
    settings = {"eval": "auto", "eval_rows": 2, "streaming": streaming}
    first = open_rows(NUMBERS, **settings)
    config = DataConfig(train=tmp_path / "rows.jsonl", **settings | changes)
    (tmp_path / "split.json").write_text(first.record.to_json())
    record = read_split(tmp_path)

    second = open_splits(config, make_renderer(config), 0, record=record)

    assert second.train.state_dict() == first.train.state_dict()
    assert set(prompts_of(second.train.take(28))) == set(NUMBERS) - set(prompts_of(first.eval))


def test_an_eval_set_that_overlaps_the_training_rows_is_reported(open_rows, tmp_path, caplog):
    open_rows(NUMBERS, eval=tmp_path / "rows.jsonl", eval_rows=5)
    assert "5 of 5 rows of data.eval" in caplog.text


def test_overlong_prompts_are_refused_or_counted(open_rows, caplog):
    with pytest.raises(InputError, match=r"line 2: the prompt is too long.*data\.overlong=drop"):
        open_rows(["a", "b" * 30])
    assert prompts_of(open_rows(["a", "b" * 30], overlong="drop").train.take(2)) == ["a", "a"]
    assert "Dropped 1 rows" in caplog.text
    with pytest.raises(InputError, match="All 1 rows were dropped"):
        open_rows(["b" * 30], overlong="drop")


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_fault_deep_in_a_stream_keeps_its_plain_message(open_rows, num_workers):
    splits = open_rows([*NUMBERS, ""], streaming=True, eval_rows=1, num_workers=num_workers)
    with pytest.raises(InputError, match=r"^\S+rows\.jsonl, line 31: 'prompt' is empty"):
        splits.train.take(31)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_miss_no_row_of_a_sharded_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "rows").mkdir()
    for shard in range(2):
        rows = [{"prompt": number} for number in NUMBERS[15 * shard :][:15]]
        tiny.write_jsonl(folder / f"train-{shard}.jsonl", rows)
    config = DataConfig(train=folder, eval=None, streaming=True, num_workers=2, shuffle=False)
    assert prompts_of(open_splits(config, make_renderer(config), 0).train.take(30)) == NUMBERS


USER = {"role": "user", "content": "hi"}


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ({"question": "hi"}, {}, "<bos>u:hi<end>\na:"),
        ({"prompt": [USER]}, {"chat": False}, "<bos>u:hi<end>\na:"),
        ({"messages": [USER, {"role": "assistant", "content": "no"}]}, {}, "<bos>u:hi<end>\na:"),
        ({"prompt": "no", "q": "hi"}, {"columns": {"prompt": "q"}}, "<bos>u:hi<end>\na:"),
        ({"prompt": "hi"}, {"system_prompt": "go"}, "<bos>s:go<end>\nu:hi<end>\na:"),
        ({"prompt": "hi"}, {"chat": False}, "<bos>hi"),
        ({"instruction": "add", "input": "1"}, {"chat": False}, "<bos>add\n\n1"),
    ],
)
def test_the_usual_rows_are_rendered(columns, settings, expected):
    task = make_renderer(DataConfig(**settings))(Row(columns, "here"))
    assert tiny.make_tokenizer().decode(task.prompt_ids) == expected


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"text": "hi"}, {}, r"here: no prompt column among: text.*data\.columns\.prompt"),
        ({"query": "hi"}, {"columns": {"prompt": "qeury"}}, "Did you mean 'query'"),
        ({"prompt": 5}, {}, "must be text or a list of messages"),
        ({"prompt": [{"from": "human"}]}, {}, "must be text or a list of messages"),
        ({"prompt": "\ud83d"}, {}, "half of a Unicode pair"),
    ],
)
def test_unusable_rows_are_named(columns, settings, message):
    with pytest.raises(InputError, match=message):
        make_renderer(DataConfig(**settings))(Row(columns, "here"))


def test_a_template_builds_the_prompt_and_leaves_other_braces():
    def render(template, **columns):
        config = DataConfig.parse({"prompt_template": template})
        return PromptRenderer(tiny.make_tokenizer(), config, None, 1)(Row(columns, "row 1"))

    task = render(r'Q{q} \boxed{answer} \frac{a}{b} {"n": {n}}', q="{n}", n=3)
    assert task.row.columns["prompt"] == r'Q{n} \boxed{answer} \frac{a}{b} {"n": 3}'
    with pytest.raises(InputError, match=r"row 1: .*\{qestion\}.*Did you mean 'question'"):
        render("{qestion}", question="a")
    with pytest.raises(InputError, match="the same prompt"):
        render(r"Use \boxed{answer}.")
    with pytest.raises(InputError, match=r"names no column.*braces: question"):
        render("Sum {1, 2}.", question="a")


def test_a_template_takes_a_spreadsheets_column_names():
    columns = {"id": 7, "Review Text": "Good.", "答案": "好", "answer": "yes"}

    filled = fill_template("{id}: {Review Text} {答案} {1, 2} {your answer}", columns, "key")

    assert filled == "7: Good. 好 {1, 2} {your answer}"
    for slip in ("review text", "Reveiw Text"):
        with pytest.raises(InputError, match="Did you mean 'Review Text'"):
            fill_template(f"{{id}}: {{{slip}}}", columns, "key")
