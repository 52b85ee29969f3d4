"""An output's format follows its name. Each is read here by another library."""

import datasets
import pandas as pd
import pytest

import thinkrl
from tests import tiny
from thinkrl import InputError

ROWS = [{"prompt": 'é, "a"\nb', "completion": "123"}, {"prompt": "=1+1", "completion": "x"}]
READERS = {
    "jsonl": lambda path: pd.read_json(path, lines=True),
    "jsonl.gz": lambda path: pd.read_json(path, lines=True),
    "json": pd.read_json,
    "csv": pd.read_csv,
    "TSV": lambda path: pd.read_csv(path, sep="\t"),
    "parquet": lambda path: datasets.Dataset.from_parquet(str(path), cache_dir=path.parent),
}


@pytest.mark.parametrize("ending", READERS)
def test_rows_come_back_and_no_cell_is_a_formula(ending, tmp_path):
    thinkrl.score(ROWS, tiny.share_of_digits, out=(out := tmp_path / f"scored.{ending}"))
    table, is_sheet = READERS[ending](out), ending in ("csv", "TSV")
    assert list(table["prompt"]) == [ROWS[0]["prompt"], "'=1+1" if is_sheet else "=1+1"]
    assert list(table["reward"]) == [0.5, 0]


def test_a_table_is_read_as_it_was_written(tmp_path):
    texts = ["-1/2", "- item", "'=1", "'tis", "-5", "'-5", "@a", "\tx"]
    rows = [{"prompt": "?", "completion": text} for text in texts]
    thinkrl.score(rows, tiny.share_of_digits, out=tmp_path / "a.csv")
    thinkrl.score(tmp_path / "a.csv", tiny.share_of_digits, out=tmp_path / "b.jsonl")
    assert [row["completion"] for row in tiny.read_jsonl(tmp_path / "b.jsonl")] == texts


def test_a_column_of_several_types_is_text_in_parquet(tmp_path):
    rows = [ROWS[0] | {"id": 1}, ROWS[1] | {"id": "a"}]
    thinkrl.score(rows, tiny.share_of_digits, out=tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet")["id"]) == ["1", "a"]


def test_generate_writes_parquet_and_refuses_an_unknown_ending(model_dir, tmp_path):
    options = {"model": model_dir, "prompts": ["1+1="], "overrides": ["rollout.max_new_tokens=3"]}
    (episode,) = thinkrl.generate(**options, out=tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet")["completion"]) == [episode.completion]
    with pytest.raises(InputError, match="must end in one of"):
        thinkrl.generate(**options, out=tmp_path / "out.xlsx")
