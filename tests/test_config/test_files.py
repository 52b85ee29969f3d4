"""Configs as people save them, their limits, and properties of overrides."""

import copy
import gzip
import json

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from thinkrl import InputError, load_config
from thinkrl.config.files import read_config
from thinkrl.config.yaml_text import dump_yaml, parse_yaml

TEXT = "data:\n  system_prompt: |\n    Wie groß\n    ist der Käfig?\nrate: 1e-5\n"
VALUES = {
    "data": {"system_prompt": "Wie groß\nist der Käfig?\n"},
    "rate": 1e-5,
}


@pytest.fixture
def read(tmp_path):
    def reader(content):
        (tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(tmp_path / "a.yaml")

    return reader


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_config_from_windows_is_the_same(read, encoding, pack):
    assert read(pack(TEXT.replace("\n", "\r\n").encode(encoding))) == VALUES


def test_only_what_is_plainly_a_number_becomes_one(read):
    values = read("a: [1e-5, 5E+3, .5e1, -2., 10_000, 0, 010, 1:30, 2026-01-31, =]")["a"]
    expected = [1e-5, 5000.0, 5.0, -2.0, 10_000, 0, "010", "1:30", "2026-01-31", "="]
    assert repr(values) == repr(expected)
    assert read("a: [yes, No, ON, off, y, 0x1F, ~]") == {
        "a": [True, False, True, False, "y", "0x1F", None]
    }
    with pytest.raises(InputError, match=r"output_dir should be text.*in quotes"):
        load_config({"model": "m", "algorithm": "grpo"}, ["train.output_dir=2026"])


def test_a_section_in_its_short_form_can_be_extended(read, tmp_path):
    (tmp_path / "base.yaml").write_text("model: m\nalgorithm: grpo\ndata: {train: a.csv}\n")
    changes = "model: {dtype: float32}\nalgorithm: dapo\ndata: {train: {limit: 5}}\n"
    assert read(f"extends: base.yaml\n{changes}") == {
        "model": {"name": "m", "dtype": "float32"},
        "algorithm": "dapo",
        "data": {"train": {"path": "a.csv", "limit": 5}},
    }


def test_text_in_an_override_keeps_its_lines_or_is_told_how_to_be_quoted():
    assert read_config({}, ["a=one\ntwo", "b=\n\n"]) == {"a": "one\ntwo", "b": "\n\n"}
    for text in ("{question}", "{question} Be brief."):
        with pytest.raises(InputError, match="quote"):
            load_config({"model": "m", "algorithm": "grpo"}, [f"data.prompt_template={text}"])


def test_anchors_and_merges_work(read):
    text = "a: {b: &b {<<: {x: 1, y: 1}, x: 2}}\nc: {<<: *b, y: 3}\n"
    assert read(text) == {"a": {"b": {"x": 2, "y": 1}}, "c": {"x": 2, "y": 3}}


def doubling(first, step):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} {step.replace('*', f'*a{n - 1}')}\n" for n in range(1, 60)
    )


BROKEN = {
    "line 2: this is not UTF-8.*Save the file as UTF-8": "a: 1\nb: Сколько будет".encode("cp1251"),
    "line 2: .*spaces instead of tabs": "a:\n\tb: 1\n",
    "line 2: .*no-break space": "a:\n  b:\u00a01\n",
    "line 1: .*single quotes": r'a: "C:\data"',
    r"line 1: .*\\boxed.*single quotes": r'a: "Use \boxed{}"',
    "line 2: YAML does not allow": "a: 1\nb: \x1b\n",
    "line 3: the key 'x' is given twice. Keep one.$": "<<: {y: 1}\nx: 1\nx: 2\n",
    "does not fit its type": "a: !!int x",
    r"line 1\d: .*aliases written out.*20,000 values": doubling("[1]", "[*, *]"),
    r"line 1\d: .*aliases written out": doubling("{k: 1}", "{<<: [*, *]}"),
    r"line \d: .*aliases written out.*4 MiB": doubling("x" * 20_000, "[*, *]"),
    r"line 3\d: .*nested more than 64": doubling("1", "[[*]]"),
    "line 1: .*nested more than 64": "a: " + "[" * 5000,
    "line 1: this alias is inside": "a: &a [1, *a]",
    "a.yaml is past the limit": "#" * 5_000_000,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_slip_or_a_config_past_a_limit_is_named(read, message):
    with pytest.raises(InputError, match=message):
        read(BROKEN[message])


def test_a_chain_of_extends_and_an_override_are_limited(tmp_path):
    for number in range(17):
        (tmp_path / f"{number}.yaml").write_text(
            f"extends: {number - 1}.yaml" if number else "a: 1"
        )
    assert read_config(tmp_path / "15.yaml") == {"a": 1}
    with pytest.raises(InputError, match=r"16\.yaml: .*limit of 16 files"):
        read_config(tmp_path / "16.yaml")
    with pytest.raises(InputError, match="limit of 64 levels"):
        read_config({}, ["a." * 5000 + "a=1"])


keys = st.sampled_from("abc")
texts = st.text("01e.-+:#= _,[]{}'\"\\\né", max_size=6) | st.sampled_from(["1e5", "no", "null"])
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=5
)
paths = st.lists(keys, min_size=3, max_size=3).map(".".join)


def nested(flat):
    tree = {}
    for path, value in flat.items():
        first, second, third = path.split(".")
        tree.setdefault(first, {}).setdefault(second, {})[third] = value
    return tree


@given(st.dictionaries(paths, scalars, max_size=6), st.lists(st.tuples(paths, values), max_size=4))
def test_overrides_set_their_keys_in_order_and_nothing_else(flat, changes):
    base = nested(flat)
    before, expected = copy.deepcopy(base), repr(nested(flat | dict(changes)))
    assert repr(read_config(base, [f"{k}={json.dumps(v)}" for k, v in changes])) == expected
    assert repr(read_config(base, dict(changes))) == expected
    assert base == before


@given(st.dictionaries(paths, scalars, min_size=1), st.dictionaries(paths, scalars, max_size=4))
def test_extends_equals_the_same_overrides(tmp_path_factory, flat, changes):
    (path := tmp_path_factory.getbasetemp() / "base.yaml").write_text(json.dumps(nested(flat)))
    assert read_config({"extends": path, **nested(changes)}) == nested(flat | changes)


@given(st.sampled_from(["train.steps", "train", "data.train.limit", "rewards.0.weight"]), texts)
def test_any_override_is_taken_or_refused_in_plain_words(key, text):
    try:
        outcome = load_config({"model": "m", "algorithm": "grpo"}, [f"{key}={text}"]).model.name
    except InputError as error:
        outcome = str(error)
    assert outcome == "m" or key.partition(".")[0] in outcome


@given(st.dictionaries(keys, values))
@example({"a": "1e5", "b": 1e-5, "c": "007"})
def test_a_stored_config_reads_back_the_same(stored):
    text = dump_yaml(stored)
    assert repr(parse_yaml(text, "here")) == repr(yaml.safe_load(text)) == repr(stored)
