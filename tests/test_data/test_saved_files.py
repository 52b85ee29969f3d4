"""Files as people save them give the rows of a clean file, or a message with the line."""

import csv
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinkrl
from tests import tiny
from thinkrl import InputError
from thinkrl.data.config import DataConfig, DataSource
from thinkrl.data.examples import RENDERERS
from thinkrl.data.readers import json_rows
from thinkrl.data.readers.sources import read_rows
from thinkrl.rewards.judging.tables import write_output

ROWS = [
    {"question": "Wie groß ist 1, 2; 3?", "answer": "007"},
    {"question": "a\nb", "answer": "1e5"},
]
TABLE = 'question,answer\n"Wie groß ist 1, 2; 3?",007\n"a\nb",1e5\n'
UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(path, content=None, **source):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.columns for row in read_rows(DataSource.parse({"path": path, **source}), "train")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@st.composite
def ways_to_save(draw):
    encoding = draw(st.sampled_from(UNICODE_ENCODINGS))
    line_end, is_packed = draw(st.sampled_from(["\n", "\r\n", "\r"])), draw(st.booleans())

    def save(path, text):
        content = text.replace("\n", line_end).encode(encoding)
        path = path.with_name(path.name + ".gz" * is_packed)
        path.write_bytes(gzip.compress(content) if is_packed else content)
        return path

    return save


cells = st.text(' ,;\t|"\n\\07e.é猫🙂\u2028', max_size=8) | st.sampled_from(["answer", "NA"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | cells,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(cells, inner, max_size=3),
    max_leaves=6,
)


@given(
    rows=st.lists(
        st.tuples(cells, cells).map(lambda r: (f"{r[0]}?", r[1])), min_size=1, max_size=5
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Sums"], []], [["Sums, 2026", ""]], [["By", "me"], ["On", "1"]]]),
    names=st.sampled_from([("question", "answer"), (" Question", "ANSWER ")]),
    blank=st.sampled_from([[], [[]], [["", ""]]]),
    save=ways_to_save(),
)
def test_any_table_reads_back(folder, rows, delimiter, quoting, title, names, blank, save):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([*title, names, *blank, *rows, *blank])
    found = read(save(folder / "rows.csv", text.getvalue()))
    assert [(row["question"], row["answer"]) for row in found] == rows


@given(
    rows=st.lists(st.fixed_dictionaries({"a": values, "b": values}), min_size=1, max_size=4),
    form=st.sampled_from(["lines", "array", "indented array", "indented objects"]),
    is_ascii=st.booleans(),
    block_size=st.sampled_from([3, 7, 1000]),
    save=ways_to_save(),
)
def test_any_json_reads_back_with_its_types(folder, rows, form, is_ascii, block_size, save):
    options = {"ensure_ascii": is_ascii, "indent": 1 if "indented" in form else None}
    text = "\n\n".join(json.dumps(v, **options) for v in ([rows] if "array" in form else rows))
    with pytest.MonkeyPatch.context() as patch:
        # Small blocks put a block's end inside every kind of token.
        patch.setattr(json_rows, "_BLOCK_SIZE", block_size)
        assert repr(read(save(folder / "rows.json", text))) == repr(rows)


@given(
    name=st.sampled_from(["a.csv", "a.json", "a.parquet", "a.jsonl.gz"]),
    start=st.integers(0, 60),
    length=st.integers(0, 9),
    noise=st.binary(max_size=4),
)
def test_a_damaged_file_is_read_or_refused_by_name(folder, name, start, length, noise):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "a.parquet")
    whole = {
        "a.csv": TABLE.encode(),
        "a.json": json.dumps(ROWS, indent=1).encode(),
        "a.parquet": (folder / "a.parquet").read_bytes(),
        "a.jsonl.gz": gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0),
    }[name]
    try:
        outcome = read(folder / name, whole[:start] + noise + whole[start + length :])
    except InputError as error:
        outcome = str(error)
    assert name in outcome if isinstance(outcome, str) else all(outcome)


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", TABLE.encode("cp1252"), "read as Western Windows text"),
        ("a.csv", f"Sums,\n\n{TABLE}", "up to line 2 is left out as a title"),
        ("a.csv", TABLE.replace('\n"', '\n,\n"'), "are left out: 2"),
        ("a.csv", TABLE.replace("007\n", "007\nquestion,answer\n"), "are left out: 1"),
        ("a.csv", 'sep=;\nquestion;answer\n"Wie groß ist 1, 2; 3?";007\n"a\nb";1e5', ""),
        ("a.csv", 'question, answer\n"Wie groß ist 1, 2; 3?", "007"\n"a\nb", 1e5', ""),
        ("a.csv", 'question,answer,\n"Wie groß ist 1, 2; 3?",007,\n"a\nb",1e5,\n,,\n', ""),
        ("A.TXT", 'question\tanswer\nWie groß ist 1, 2; 3?\t007\n"a\nb"\t1e5'.encode("utf-16"), ""),
        ("a.jsonl", "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS), ""),
    ],
)
def test_exports_give_the_same_rows_and_say_what_is_left(tmp_path, caplog, name, content, warning):
    assert read(tmp_path / name, content) == ROWS
    assert warning in caplog.text if warning else not caplog.text


def test_a_header_of_unusual_names_is_not_taken_for_a_title(tmp_path):
    assert read(tmp_path / "a.csv", ",body,kind\n0,hi,question\n") == [
        {"column_1": "0", "body": "hi", "kind": "question"}
    ]
    assert read(tmp_path / "b.csv", "Sums\nq;a\n1,2;3\n") == [{"q": "1,2", "a": "3"}]
    assert read(tmp_path / "c.csv", "prompt\na; b\nc; d\n") == [
        {"prompt": p} for p in ("a; b", "c; d")
    ]


@pytest.mark.parametrize(
    "text",
    ["café", "¿Cuánto es 2 más 2?", "Où est l\u2019élève ?", "It is £5", "æbler på øen", "20°C"],
)
def test_a_short_western_file_is_read_and_quoted(tmp_path, caplog, text):
    content = f"question,answer\n{text},4\n".encode("cp1252")
    assert read(tmp_path / "a.csv", content) == [{"question": text, "answer": "4"}]
    assert text in caplog.text


@pytest.mark.parametrize("text", ["12°\u00d734²", "$\\frac{7}{x^2}≤π\u00d7√3$", "é"])
def test_utf8_is_never_taken_for_another_encoding(tmp_path, caplog, text):
    assert read(tmp_path / "a.csv", f"q\n{text}\n") == [{"q": text}]
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("Сколько будет два плюс два?", "cp1251", "line 3: this is not UTF-8"),
        ("小明有三个苹果", "gbk", "line 3: this is not UTF-8"),
        ("Ali'nin beş elması var. İkisini yediğinde kaç elması kalır?", "cp1254", "not UTF-8"),  # noqa: RUF001
        ("Ile to jest pięć dodać sześć?", "cp1250", "read as Western Windows text"),
    ],
)
def test_another_code_page_is_never_misread_in_silence(tmp_path, caplog, text, encoding, message):
    try:
        read(tmp_path / "a.csv", f"question\nplain\n{text}\n".encode(encoding))
        said = caplog.text
    except InputError as error:
        said = str(error)
    assert message in said
    assert "data.train.encoding=" in said
    assert read(tmp_path / "a.csv", encoding=encoding)[1] == {"question": text}


def test_the_delimiter_and_the_header_can_be_named(tmp_path):
    assert read(tmp_path / "a.csv", "x,y\nq:a\n1:2\n", delimiter=":", header_line=2) == [
        {"q": "1", "a": "2"}
    ]


@pytest.mark.parametrize(
    ("name", "content", "source", "message"),
    [
        ("a.csv", "q\né\ufffd\n".encode() + b"\xe9\n", {}, "line 3: this is not UTF-8"),
        ("a.csv", "q\na\nb".encode("utf-16")[:-1], {}, "line 3: this is not UTF-16"),
        ("a.csv", "Sums\n\nquestion,answer\n1,200,3\n", {}, r"line 4: 3 values.*header_line"),
        ("a.csv", "question,answer,\n1,200,3\n", {}, "line 2: 3 values under 2"),
        ("a.csv", "Answer,ANSWER\n1,2\n", {}, "line 2: both 'Answer' and 'ANSWER'"),
        ("a.json", '[{"q": 1},\n{"q": 2}', {}, "line 2: .*cut off"),
        ("a.json", '[{"q": 1}\n{"q": 2}]', {}, "line 2: .*followed by ','"),
        ("a.json", '[{"q": 1}]\n[{"q": 2}]', {}, "line 2: more follows"),
        ("a.jsonl", f'{{"q": {"1" * 5000}}}', {}, "line 1: a number has too many digits"),
        ("a.jsonl.gz", gzip.compress(b'{"q": 1}', mtime=0)[:-9], {}, "the file is whole"),
        (
            "a.jsonl",
            '{"conversations": [{"from": "x", "value": ""}]}',
            {},
            "line 1: a turn is from",
        ),
        ("a.jsonl", "", {"delimiter": ";"}, "delimiter has no effect"),
        ("a.csv", "", {"encoding": "base64"}, "is no encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_in_doubt_is_named(tmp_path, name, content, source, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content, **source)


@pytest.mark.parametrize(
    ("value", "warning"),
    [("0,5", "decimal comma"), ("[{'role': 'user'}]", "list of messages"), ("Total", "totals")],
)
def test_doubtful_cells_stay_as_they_are_with_a_warning(tmp_path, caplog, value, warning):
    assert read(tmp_path / "a.csv", f"q;a\n{value};1\n") == [{"q": value, "a": "1"}]
    assert warning in caplog.text


def test_a_caller_can_go_on_past_broken_rows(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"q": 1}\n{\n3\n{"q": 4}\n')
    errors = []
    rows = read_rows(DataSource(path=str(path)), "train", on_broken=errors.append)
    assert [row.columns["q"] for row in rows] == [1, 4]
    assert [str(error).partition(":")[0][-6:] for error in errors] == ["line 2", "line 3"]


def test_the_text_files_of_a_folder_are_not_retyped(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "rows").mkdir()
    (folder / "train.csv").write_bytes(TABLE.encode("utf-16"))
    assert read(folder) == ROWS


@pytest.mark.parametrize("key", ["split", "subset"])
def test_a_part_that_a_saved_data_set_lacks_is_not_taken_for_the_whole(tmp_path, key):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    with pytest.raises(InputError, match=rf"data\.train\.{key} has no effect"):
        read(tmp_path / "saved", **{key: "test"})


@pytest.mark.parametrize("key", ["shuffle_buffer", "prefetch"])
def test_a_loader_setting_without_effect_is_refused(key):
    with pytest.raises(InputError, match=f"'{key}' has no effect"):
        DataConfig.parse({key: 3})


def turn(speaker, value):
    return {"from": speaker, "value": value}


CHAT = [turn("human", "1"), turn("gpt", "2"), turn("human", "3")]
ALPACA = {"instruction": "3", "input": "", "output": "4"}
TOKENS = "<bos>s:go<end>\nu:1<end>\na:2<end>\nu:3<end>\na:4<end>"


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("demonstrations", {"system": "go", "conversations": [*CHAT, turn("gpt", "4")]}, TOKENS),
        ("demonstrations", {"Messages": [turn("system", "go"), *CHAT, turn("GPT", "4")]}, TOKENS),
        ("demonstrations", {**ALPACA, "system": "go", "history": [["1", "2"]]}, TOKENS),
        ("demonstrations", {**ALPACA, "input": "5"}, "<bos>u:3\n\n5<end>\na:4<end>"),
        (
            "pairs",
            {"conversations": CHAT[:1], "chosen": turn("gpt", "2"), "rejected": turn("gpt", "5")},
            "<bos>u:1<end>\na:2<end>",
        ),
    ],
)
def test_sharegpt_and_alpaca_rows_give_the_tokens_of_a_plain_chat(tmp_path, kind, row, expected):
    config, tokenizer = DataConfig(train=tmp_path / "a.json"), tiny.make_tokenizer()
    (tmp_path / "a.json").write_text(json.dumps([row]))
    example = RENDERERS[kind](tokenizer, config, 99)(next(read_rows(config.train, "train")))
    assert tokenizer.decode(example.traces[0].token_ids) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Who spoke?", "conversation": [turn("Ann", "Hi")]},
        {"text": "a", "conversation": ["Hi"]},
        {"text": "a", "conversation": []},
        {"question": "a", "instruction": "b", "system": "c"},
    ],
)
def test_rows_that_only_resemble_a_layout_are_left_alone(tmp_path, row):
    assert read(tmp_path / "a.jsonl", json.dumps(row)) == [row]


def test_verl_parquet_is_scored_against_its_ground_truth(cli, tmp_path):
    rows = [
        {
            "data_source": "gsm8k",
            "prompt": [{"role": "user", "content": "3+4", **extra}],
            "reward_model": {"style": "rule", "ground_truth": "7"},
            "extra_info": {"answer": "8"},
            "completion": completion,
        }
        for completion, extra in (("7", {"name": "me"}), ("8", {}))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[1]["prompt"] == rows[1]["prompt"]
    assert cli("score", "--data", "a.parquet", "--reward", "math", "--out", "out.jsonl")[0] == 0
    assert [row["reward"] for row in tiny.read_jsonl(tmp_path / "out.jsonl")] == [1, 0]


def test_outputs_keep_the_names_that_the_user_gave(cli, tmp_path):
    rows = read(tmp_path / "a.csv", "Question ;Final Answer;COMPLETION\n3+4;7;7\n")
    own = {"Question ": "3+4", "Final Answer": "7", "COMPLETION": "7"}
    assert cli("score", "--data", "a.csv", "--reward", "math", "--out", "out.jsonl")[0] == 0
    assert tiny.read_jsonl(tmp_path / "out.jsonl") == [
        own | {"reward": 1, "reward_outcome": "correct"}
    ]
    write_output(tmp_path / "judged.jsonl", rows)
    assert tiny.read_jsonl(tmp_path / "judged.jsonl") == [own]


def test_the_judging_commands_take_the_setting_that_their_message_offers(cli, tmp_path):
    (tmp_path / "a.csv").write_bytes("Prompt;Completion\n1: Сколько будет?;4\n".encode("cp1251"))
    command = ("pairs", "--model", "none", "--data", "a.csv", "--out", "out.jsonl")
    assert "--encoding=NAME" in cli(*command)[2]
    assert "No prompt has two different completions" in cli(*command, "--encoding=cp1251")[2]


def test_a_spreadsheet_trains_to_the_same_metrics_as_a_clean_file(config, tmp_path):
    seen = []

    def reward(completion, answer, **row):
        seen.append(row.get("My Notes"))
        return tiny.share_of_digits(completion) + int(answer)

    rows = tiny.read_jsonl(tmp_path / "rows.jsonl")
    lines = [
        "Sums",
        "",
        "Prompt ;ANSWER;My Notes",
        *(f"{r['prompt']};{r['answer']}; 01" for r in rows),
    ]
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-16")))
    metrics = []
    for name in ("rows.jsonl", "rows.csv.gz"):
        changes = {"data.train": tmp_path / name, "train.output_dir": tmp_path / f"{name}.run"}
        thinkrl.train(config, {**changes, "rewards": [reward], "train.steps": 1}, progress=False)
        metrics.append(tiny.without_times(tiny.read_jsonl(tmp_path / f"{name}.run/metrics.jsonl")))
    assert metrics[0] == metrics[1]
    assert seen[-1] == " 01"
