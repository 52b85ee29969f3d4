import pytest

from tests.tiny import read_jsonl, write_jsonl


@pytest.fixture
def score(cli, tmp_path, no_model_loading):
    def run(rows, reward, *overrides):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return cli("score", "--data", data, "--reward", reward, "--out", "out.jsonl", *overrides)

    return run


def test_rows_keep_their_order_and_failures_their_reason(score, tmp_path):
    rows = [
        {"completion": "It is 7", "answer": "7", "reward_failure": "from an earlier pass"},
        {"completion": "It is 7", "answer": "\x1b[2J nobody can tell"},
        {"completion": None, "answer": "7"},
        {"completion": [{"role": "assistant", "content": "8"}], "answer": "7"},
        {"completion": "", "answer": "7"},
        {"completion": "7", "answer": "7", "status": "truncated"},
    ]
    status, output, errors = score(rows, "math", "rewards.0.require_finished=true")
    lines = read_jsonl(tmp_path / "out.jsonl")
    assert status == 0
    assert [line["completion"] for line in lines] == [row["completion"] for row in rows]
    assert [line["reward"] for line in lines] == [1, None, None, 0, 0, 0]
    assert [line["reward_outcome"] for line in lines[3:]] == ["wrong", "no_answer", "no_answer"]
    assert "reward_failure" not in lines[0]
    assert "cannot be read" in lines[1]["reward_failure"]
    assert "line 3: 'completion' is empty" in lines[2]["reward_failure"]
    assert "Scored 4 of 6 rows, with a mean reward of 0.2500" in output
    assert "\x1b[2J" not in output + errors


def test_a_function_scores_renamed_columns(score, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(completion, prompt): return len(prompt) / len(completion)"
    )
    rows = [{"question": "abc", "text": "ab"}, {"question": "abc", "text": ""}]
    assert score(rows, "mine.py:f", "data.columns.completion=text")[0] == 0
    first, second = read_jsonl(tmp_path / "out.jsonl")
    assert first == {**rows[0], "reward": 1.5}
    assert second["reward"] is None
    assert "ZeroDivisionError" in second["reward_failure"]


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        ({"text": "7", "answer": "7"}, ["math"], "data.columns.completion=NAME"),
        ({"completion": "7"}, ["math"], "data.columns.answer=NAME"),
        ({"completion": "7"}, ["maths"], "Did you mean 'math'"),
        ({"completion": "7"}, ["math", "rewards.0.timout=1"], "Did you mean 'timeout'"),
    ],
)
def test_a_fault_in_the_input_writes_nothing(score, tmp_path, row, arguments, message):
    status, _, errors = score([row], *arguments)
    assert status == 2
    assert message in errors
    assert not (tmp_path / "out.jsonl").exists()


def test_an_existing_file_is_kept(score, tmp_path):
    (tmp_path / "out.jsonl").write_text("mine")
    assert score([{"completion": "7", "answer": "7"}], "math")[0] == 2
    assert (tmp_path / "out.jsonl").read_text() == "mine"
