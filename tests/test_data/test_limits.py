import gzip
import json
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest

from tests import tiny
from thinkrl import InputError
from thinkrl.data.config import DataConfig, DataSource
from thinkrl.data.examples import RENDERERS
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.readers.sources import read_rows
from thinkrl.data.records import Row
from thinkrl.utils import limits


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("q\n" + "".join(f'"{row["q"]}"\n' for row in rows))
    else:
        is_array = path.suffix == ".json"
        path.write_text(json.dumps(rows) if is_array else "\n".join(map(json.dumps, rows)))
    return read_rows(DataSource(path=str(path)), "train")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("unit", ["xx", "x\n"])
def test_the_limit_on_size_is_on_each_row(tmp_path, monkeypatch, name, unit):
    monkeypatch.setattr(limits, "MAX_ROW_SIZE", 1000)
    small = [{"q": unit * 300}] * 3
    assert len(list(save(tmp_path / name, small))) == 3
    with pytest.raises(InputError, match=r"(line|row) \d+: the row is larger than the limit"):
        list(save(tmp_path / name, [*small, {"q": unit * 600}]))


def test_a_row_with_a_dozen_photographs_fits(tmp_path):
    images = [{"bytes": bytes([number]) * 4_000_000} for number in range(12)]
    (row,) = save(tmp_path / "a.parquet", [{"prompt": "?", "images": images}])
    assert row.columns["images"] == images


@pytest.mark.parametrize("template", ["{}", "[{}]"])
def test_nesting_is_limited(tmp_path, template):
    def read(depth):
        row = '{"q": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"
        (tmp_path / "a.json").write_text(template.format(row))
        return list(read_rows(DataSource(path=str(tmp_path / "a.json")), "train"))

    assert read(64)
    for depth in (65, 100_000):
        with pytest.raises(InputError, match=r"line 1.*nested more than 64 deep"):
            read(depth)


def test_a_gzip_bomb_is_refused_before_its_first_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_GZIP_SIZE", limits.MIB)
    source = DataSource(path=str(path := tmp_path / "a.jsonl.gz"))
    path.write_bytes(gzip.compress(b'{"q": 1}\n' * 500_000))
    with pytest.raises(InputError, match="more than 250 times its size"):
        next(read_rows(source, "train"))
    # Rows that share all but a number are as repetitive as real data get.
    system = " ".join(map(str, range(2000)))
    path.write_bytes(
        gzip.compress("".join(f'{{"q": "{system} {n}"}}\n' for n in range(400)).encode())
    )
    assert len(list(read_rows(source, "train"))) == 400


HUGE = "a b " * 200_000


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("prompts", {"prompt": HUGE}),
        ("demonstrations", {"prompt": HUGE, "completion": "a"}),
        ("pairs", {"prompt": "a", "chosen": "a", "rejected": HUGE}),
        ("steps", {"prompt": "a", "steps": [HUGE, HUGE], "labels": [1, 1]}),
    ],
)
def test_a_row_far_beyond_the_context_is_refused_unread(kind, row, chat, monkeypatch):
    tokenizer, config, lengths = tiny.make_tokenizer(), DataConfig(chat=chat), []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda t, **o: lengths.append(len(t)) or encode(t, **o)
    )
    make = RENDERERS.get(kind, partial(PromptRenderer, max_new_tokens=1))

    with pytest.raises(InputError, match=r"too long: it has at least \d+ tokens"):
        make(tokenizer, config, 64)(Row(row, "row 1"))

    assert max(lengths) < len(HUGE) / 10


def test_such_a_row_is_truncated_to_its_own_first_tokens():
    tokenizer = tiny.make_tokenizer()
    render = RENDERERS["demonstrations"](tokenizer, DataConfig(overlong="truncate"), 9)
    (trace,) = render(Row({"text": HUGE}, "row 1")).traces
    assert tokenizer.decode(trace.token_ids) == "<bos>a b a b "
