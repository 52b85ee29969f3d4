"""What the page is given to show."""

import json
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.test_diagnostics.test_report.folders import (
    HOSTILE,
    curve,
    evaluated_run,
    hostile_run,
    report_on,
    sample,
    write_run,
)
from thinkrl.diagnostics.report.history import History
from thinkrl.diagnostics.report.logs import Log
from thinkrl.diagnostics.report.samples import choose_samples
from thinkrl.diagnostics.report.truncation import fit
from thinkrl.utils.pages import encode


def test_the_interval_is_paired_row_by_row(tmp_path):
    # Half the rows are always right, so pairing leaves only the 20 that changed to vary.
    before, after = [1.0] * 100 + [0.0] * 100, [1.0] * 120 + [0.0] * 80
    (run,) = report_on(evaluated_run(tmp_path / "run", before, after))
    change = run["gain"]["change"]
    assert (run["gain"]["before"], run["gain"]["after"]) == (0.5, 0.6)
    assert (change["mean"], change["better"], change["worse"], change["rows"]) == (0.1, 20, 0, 200)
    exact = [wins / 200 for wins in stats.binom.interval(0.95, 200, 0.1)]
    assert change["interval"] == pytest.approx(exact, abs=0.0051)


def test_many_rows_get_the_interval_of_a_paired_t_test(tmp_path):
    before = [row % 7 / 7 for row in range(2100)]
    after = [reward + row % 3 / 10 for row, reward in enumerate(before)]
    (run,) = report_on(evaluated_run(tmp_path / "run", before, after))
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert run["gain"]["change"]["interval"] == pytest.approx(list(expected), abs=1e-5)


def test_a_row_without_a_score_is_left_out_and_counted(tmp_path):
    (run,) = report_on(evaluated_run(tmp_path / "run", [0.0, 0.0, None, 1.0], [1.0, 0.0, 9.0, 1.0]))
    change = run["gain"]["change"]
    assert (change["mean"], change["rows"], change["rows_left_out"]) == (1 / 3, 3, 1)


def test_other_rows_get_an_interval_that_is_not_paired(tmp_path):
    metrics = [{"step": 0, "eval/reward": 0.5}, {"step": 4, "eval/reward": 1.5}]
    lines = [sample(0, row, row % 2) for row in range(50)]
    lines += [sample(4, row, row % 2 + 1, prompt=f"new {row}") for row in range(50)]
    (run,) = report_on(write_run(tmp_path / "run", metrics, eval_samples=lines))
    margin = 1.96 * math.sqrt(2 * 0.25 / 49)
    assert run["gain"]["change"] == {
        "mean": 1,
        "interval": pytest.approx([1 - margin, 1 + margin], abs=1e-4),
        "rows": 50,
    }


def test_runs_are_compared_with_the_first_only_under_the_same_rewards(tmp_path):
    first = evaluated_run(tmp_path / "a" / "run", [0.0] * 4, [1.0, 0.0, 0.0, 0.0])
    second = evaluated_run(tmp_path / "b" / "run", [0.0] * 4, [0.0, 1.0, 1.0, 1.0])
    third = evaluated_run(tmp_path / "c" / "run", [0.0] * 4, [1.0] * 4, rewards=[{"name": "other"}])
    runs = report_on(first, second, third, first)
    assert [run["name"] for run in runs] == ["a/run", "b/run", "c/run"]
    against = runs[1]["against_first"]
    assert (against["mean"], against["better"], against["worse"]) == (0.5, 3, 1)
    assert "against_first" not in runs[2]


def test_the_phases_add_up_to_the_steps_and_the_evaluations(tmp_path):
    (run,) = report_on(evaluated_run(tmp_path / "run", [0.0], [1.0]))
    expected = {"Sampling": 20, "Scoring": 4, "Updating": 12, "Evaluating": 10, "Other": 4}
    assert dict(run["seconds"]) == expected


def test_a_half_written_line_is_normal_and_a_damaged_one_is_counted(tmp_path):
    folder = evaluated_run(tmp_path / "run", [0.0, 0.0], [1.0, 1.0])
    (whole,) = report_on(folder)
    for log in folder.glob("*.jsonl"):
        log.write_bytes(log.read_bytes() + b'{"step": 5, "prompt": "\xe2\x82')
    assert report_on(folder) == [whole]

    lines = (folder / "metrics.jsonl").read_bytes().split(b"\n")
    lines[2:3] = [b"\0\0\xff", b'{"step": 2, "loss": "text"}', b'{"step": 2, "lo', b""]
    (folder / "metrics.jsonl").write_bytes(b"\n".join(lines))
    (folder / "config.yaml").write_text("train: [")
    (run,) = report_on(folder)
    assert curve(run, "reward/mean")["steps"] == [1, 3, 4]
    assert run["notes"] == [
        "config.yaml is missing or cannot be read.",
        "Damaged lines of metrics.jsonl were skipped: 3.",
    ]


def test_any_text_survives_and_a_number_that_is_not_finite_is_a_gap(tmp_path):
    folder = hostile_run(tmp_path / "run", HOSTILE)
    (run,) = report_on(folder)
    assert (folder / "report.html").read_text().isascii()
    assert curve(run, HOSTILE)["values"] == [1, 2, 3]
    assert (curve(run, "loss")["values"], curve(run, "loss")["missing"]) == ([1, None, None], 2)
    assert run["samples"]["steps"][0]["groups"][0]["completions"][0]["failures"] == {
        HOSTILE: HOSTILE
    }


def test_a_key_in_the_config_is_not_passed_on(tmp_path):
    options = {"name": "mine", "api_key": "sk-123", "api_key_env": "MY_KEY", "eos_token": "</s>"}
    (run,) = report_on(write_run(tmp_path / "run", rewards=[options]))
    shown = {key: value for key, value in run["settings"] if key.startswith("rewards")}
    expected = options | {"api_key": "[hidden]"}
    assert shown == {f"rewards.0.{key}": value for key, value in expected.items()}


def test_a_key_in_a_header_a_list_or_a_number_is_hidden_too(tmp_path):
    options = {"headers": {"X-API-Key": "sk-1"}, "api_keys": ["sk-2"], "token": "sk-3"}
    (run,) = report_on(write_run(tmp_path / "run", rewards=[options | {"password": 1234}]))
    assert [value for key, value in run["settings"] if "rewards" in key] == ["[hidden]"] * 4


def test_thinned_curves_keep_their_means_and_their_spikes(tmp_path):
    metrics = [{"step": step, "loss": step, "grad_norm": 1.0} for step in range(1, 3001)]
    metrics[1233]["grad_norm"] = 100.0
    (run,) = report_on(write_run(tmp_path / "run", metrics))
    assert run["stride"] == 3
    assert curve(run, "loss")["values"] == list(range(2, 3000, 3))
    spiky = curve(run, "grad_norm")
    assert (max(spiky["highs"]), max(spiky["values"]), max(spiky["lows"])) == (100, 34, 1)


def test_curves_are_coarsened_and_then_left_out_to_fit(tmp_path):
    metrics = [{"step": step} | {f"m{i}": step for i in range(8)} for step in range(1, 401)]
    history = History(Log(write_run(tmp_path / "run", metrics) / "metrics.jsonl"))
    assert list(history.read()) == metrics
    curves, stride = history.curves(10_000)
    assert (len(curves), stride, curves[0]["values"][:2]) == (8, 8, [4.5, 12.5])
    assert not history.is_missing_metrics
    assert len(history.curves(3000)[0]) == 2
    assert history.is_missing_metrics


def test_thinned_samples_keep_both_ends_a_diagnosed_step_and_whole_groups(tmp_path):
    lines = [sample(step, i // 4) for step in range(1, 201) for i in range(100)]
    log = Log(write_run(tmp_path / "run", samples=lines) / "samples.jsonl")
    chosen = choose_samples(log, 40_000, notable=[77])
    assert len(encode(chosen)) <= 40_500
    assert [each["step"] for each in chosen["steps"]] == [1, 50, 77, 100, 150, 200]
    assert not chosen["has_every_step"]
    for each in chosen["steps"]:
        assert not each["is_whole"]
        assert [group["number"] for group in each["groups"]][:2] == [0, 1]
        answers = {
            answer["completion"] for group in each["groups"] for answer in group["completions"]
        }
        assert answers == {f"answer at {each['step']}"}
        assert {len(group["completions"]) for group in each["groups"]} == {4}


def test_a_short_run_keeps_every_sample(tmp_path):
    (run,) = report_on(evaluated_run(tmp_path / "run", [0.0], [1.0]))
    assert run["samples"]["has_every_step"]
    assert run["eval_samples"]["has_every_step"]
    sizes = [
        len(group["completions"]) for step in run["samples"]["steps"] for group in step["groups"]
    ]
    assert sizes == [2] * 8


def test_text_that_grows_when_it_is_escaped_cannot_pass_the_size_limit(tmp_path):
    text = "<" * 20_000
    lines = [sample(step, i // 8, completion=text) for step in range(8) for i in range(16)]
    metrics = [{"step": step} | {f"{i}{text[:190]}": i for i in range(300)} for step in range(8)]
    model = {f"key {i}": text for i in range(10)}
    runs = [write_run(tmp_path / name, metrics, lines, lines, model=model) for name in "ab"]
    first, _ = report_on(*runs)
    assert (runs[0] / "report.html").stat().st_size < 10_000_000
    (group,) = first["samples"]["steps"][0]["groups"]
    assert group["is_cut"]
    assert "characters left out" in group["completions"][0]["completion"]
    assert "Some metrics are left out" in first["notes"][-1]


def test_memory_does_not_follow_the_length_of_the_log(tmp_path):
    def peak(num_steps):
        metrics = [{"step": step, "loss": step / 7} for step in range(1, num_steps + 1)]
        log = Log(write_run(tmp_path / str(num_steps), metrics) / "metrics.jsonl")
        tracemalloc.start()
        try:
            assert sum(1 for _ in History(log).read()) == num_steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) < 1.5 * peak(2000)


@given(st.lists(st.tuples(st.integers(0, 12), st.text(max_size=9))), st.booleans())
def test_bisection_finds_the_lines_that_a_scan_does(tmp_path_factory, entries, is_live):
    lines = [{"step": step, "text": text} for step, text in sorted(entries)]
    path = tmp_path_factory.getbasetemp() / "log.jsonl"
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    path.write_bytes(text.encode() + b'{"step": 13, "te' * is_live)
    log = Log(path)
    assert log.last_step() == (lines[-1]["step"] if lines else None)
    for step in range(14):
        assert list(log.lines(log.span(step))) == [line for line in lines if line["step"] == step]


def test_a_long_text_keeps_both_its_ends():
    shorter = fit("start" + "x" * 10_000 + "verdict", 400)
    assert shorter == f"start{'x' * 123} [... 9,756 characters left out ...] {'x' * 121}verdict"
