"""`thinkrl report`, and the report that a run leaves."""

import base64
import hashlib
import re
import subprocess
import sys

import pytest
import yaml

from tests import tiny
from tests.test_diagnostics.test_report.folders import (
    MARKUP,
    curve,
    data_of,
    evaluated_run,
    hostile_run,
    write_run,
)
from thinkrl.diagnostics.report.page import write_report


def test_a_run_leaves_a_report_of_its_own_logs_and_names_it(cli, config, tmp_path):
    config["data"] |= {"eval": "auto", "eval_rows": 6}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    status, output, _ = cli("train", "--config", "config.yaml")
    folder = tmp_path / "run"
    assert status == 0
    assert output.endswith(f"The report is in {folder / 'report.html'}\n")

    (run,) = data_of(folder / "report.html")
    first, *steps = tiny.read_jsonl(folder / "metrics.jsonl")
    rewards = [line["reward/mean"] for line in steps]
    assert curve(run, "reward/mean")["values"] == pytest.approx(rewards, rel=1e-4)
    change = run["gain"]["change"]
    assert change["mean"] == pytest.approx(steps[-1]["eval/reward"] - first["eval/reward"])
    assert change["rows"] == 6
    groups = [group for step in run["samples"]["steps"] for group in step["groups"]]
    shown = [answer["completion"] for group in groups for answer in group["completions"]]
    assert shown == [line["completion"] for line in tiny.read_jsonl(folder / "samples.jsonl")]
    assert ["algorithm.learning_rate", "0.003"] in run["settings"]
    assert run["notes"] == []


def test_where_the_page_goes(cli, tmp_path):
    for name in "ab":
        write_run(tmp_path / name, [{"step": 1, "loss": 1}])
    assert cli("report", "a")[:2] == (0, "The report is in a/report.html\n")
    assert cli("report", "a", "b")[:2] == (0, "The report is in comparison.html\n")
    assert [run["name"] for run in data_of(tmp_path / "comparison.html")] == ["a", "b"]
    assert cli("report", "b", "--out", "comparison.html")[0] == 0
    assert [run["name"] for run in data_of(tmp_path / "comparison.html")] == ["b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a training run: there is no such folder."),
        (["runs"], "it has no metrics.jsonl. Did you mean runs/a?"),
        (["runs/a/metrics.jsonl"], "Did you mean runs/a?"),
        (["runs/a", "--out", "runs"], "--out: runs must be a file"),
        (["runs/a", "--out", "runs/a/metrics.jsonl/page.html"], "cannot make runs/a/metrics.jsonl"),
        (["runs/a", "--out", "runs/a/metrics.jsonl"], "exists and is not a report"),
        (["runs/a"] * 25, "1 to 24 runs, and 25 were given"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(cli, tmp_path, arguments, message):
    write_run(tmp_path / "runs" / "a", [{"step": 1, "loss": 1}])

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    status, _, error = cli("report", *arguments)
    assert status == 2
    assert message in error
    assert files() == before


def test_the_page_loads_nothing_and_allows_only_its_own_code(tmp_path):
    pages = []
    for text in ("plain", MARKUP):
        folder = hostile_run(tmp_path / str(len(pages)), text)
        write_report([folder], folder / "report.html")
        pages.append((folder / "report.html").read_text())
    plain, hostile = pages
    assert plain.count("<") == hostile.count("<")
    source = plain.replace("http://www.w3.org/2000/svg", "")
    assert not re.search(r'https?:|url\(|@import|\bsrc=|href="[^#]', source)
    policy = re.search(r'"Content-Security-Policy" content="(.*?)"', plain)[1].split("; ")
    assert "default-src 'none'" in policy
    for tag in ("style", "script"):
        (code,) = re.findall(f"<{tag}>(.*?)</{tag}>", plain, re.DOTALL)
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        assert f"{tag}-src 'sha256-{digest}'" in policy


@pytest.mark.integration
def test_the_command_does_not_import_torch(tmp_path):
    folder = evaluated_run(tmp_path / "run", [0.0, 1.0], [1.0, 1.0])
    command = [sys.executable, "-X", "importtime", "-m", "thinkrl", "report", folder]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "thinkrl.evaluation.estimates" in modules
    assert not modules & {"torch", "transformers"}
