import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from thinkrl import InputError
from thinkrl.data.config import DataSource
from thinkrl.data.readers import read_rows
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
