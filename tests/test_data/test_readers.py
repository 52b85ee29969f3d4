import json
import re

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from tests import tiny
from thinkrl import InputError
from thinkrl.data.config import DataSource
from thinkrl.data.readers.sources import read_rows
from thinkrl.data.tasks.arithmetic import arithmetic

ROWS = [{"question": 'Say "a, b"\nthen stop', "answer": "007"}, {"question": "é?", "answer": "NA"}]


def read(path, role="train", streaming=False, **source):
    rows = read_rows(DataSource(path=str(path), **source), role, streaming=streaming)
    return [row.columns for row in rows]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("rows.json", json.dumps(ROWS, indent=2)),
        ("lines.json", "\n".join(map(json.dumps, ROWS))),
        ("rows.csv", 'question,answer\r\n"Say ""a, b""\nthen stop",007\r\n,\r\né?,NA\r\n'),
        ("rows.tsv", 'question\tanswer\n"Say ""a, b""\nthen stop"\t007\né?\tNA'),
    ],
)
def test_text_formats_give_the_same_rows_and_retype_nothing(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == ROWS
    assert read(tmp_path / "rows.parquet", limit=1) == ROWS[:1]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_folder_laid_out_like_a_hub_data_set(tmp_path, monkeypatch, streaming):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "rows").mkdir()
    tiny.write_jsonl(folder / "train.jsonl", ROWS[:1])
    tiny.write_jsonl(folder / "test.jsonl", ROWS[1:])
    assert read(folder, streaming=streaming) == ROWS[:1]
    assert read(folder, "eval", streaming) == ROWS[1:]
    with pytest.raises(InputError, match=r"no split 'dev'.*train, test"):
        read(folder, split="dev")


def test_a_folder_from_save_to_disk(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    assert read(tmp_path) == ROWS


def test_the_images_of_a_data_set_are_not_decoded(tmp_path):
    image = {"bytes": b"any file", "path": None}
    rows = [{"image": image, "images": [image]}]
    features = datasets.Features(image=datasets.Image(), images=datasets.List(datasets.Image()))
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path)
    assert read(tmp_path) == rows


def test_a_hub_id_goes_to_datasets_with_its_subset(monkeypatch):
    calls = []

    def load_dataset(*args, **kwargs):
        calls.append((args, kwargs))
        return {"train": None, "test": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("openai/gsm8k", "eval", streaming=True, subset="main") == ROWS
    assert calls == [(("openai/gsm8k", "main"), {"streaming": True})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"q": 1}\n\n{"q": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"q": 1}\n[1]\n', "a.jsonl, line 2: expected an object"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.json", b'[{"q": 1},\n{q}]', "a.json, line 2: not valid JSON"),
        ("a.csv", b'q,a\n"x\ny",1\n1,200,3\n', "a.csv, line 4: 3 values under 2"),
        ("a.csv", b'q,a\n"open,1\n', "a.csv, line 2: not valid CSV"),
        ("a.csv", b"q,q\n1,2\n", "two columns are named 'q'"),
        ("a.parquet", b"nonsense", "not a readable Parquet"),
        ("a.xlsx", b"", "unknown file type"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_missing_sources_suggest_the_nearest(tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(InputError, match=r"no file or folder.*Did you mean .*train\.jsonl"):
        read(tmp_path / "trian.jsonl")
    with pytest.raises(InputError, match="Did you mean 'arithmetic'"):
        read("builtin:aritmetic")
    with pytest.raises(InputError, match="as a folder or a hub data set"):
        read("nobody/nothing")


def test_arithmetic_is_right_and_its_splits_share_no_pair_of_numbers():
    pairs = {"train": set(), "eval": set()}
    for split, seen in pairs.items():
        for row in arithmetic(split):
            a, sign, b = re.fullmatch(r"What is (\d+) (.) (\d+)\?", row["prompt"]).groups()
            assert int(row["answer"]) == int(a) + int(sign + b)
            seen.add(frozenset((a, b)))
    assert len(pairs["train"]) > len(pairs["eval"]) > 256
    assert not pairs["train"] & pairs["eval"]
