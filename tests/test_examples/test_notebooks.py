"""The notebooks' cells, run in this process with smaller parameters."""

import ast
import json
import re
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
import pytest

from tests import tiny

NOTEBOOKS = Path(__file__).parents[2] / "examples/notebooks"


def code_cells(path):
    return [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run_notebook(monkeypatch, tmp_path):
    """Returns a notebook's variables, and the axes that it showed by their titles."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    shown = {}
    monkeypatch.setattr(
        plt, "show", lambda: shown.update({ax.get_title(): ax for ax in plt.gcf().axes})
    )

    def run(name, **parameters):
        variables = {"__name__": "__main__"}
        first, *others = code_cells(NOTEBOOKS / f"{name}.ipynb")
        assert first["metadata"]["tags"] == ["parameters"]
        exec("".join(first["source"]), variables)
        assert parameters.keys() <= variables.keys()
        variables |= parameters
        for cell in others:
            exec(compile("".join(cell["source"]), f"{name}, {cell['id']}", "exec"), variables)
        return variables, shown

    yield run
    plt.close("all")


def test_own_reward_plots_the_rewards_that_its_answers_got(run_notebook, model_dir):
    made, axes = run_notebook("own_reward", MODEL=str(model_dir), STEPS=2, HELD_OUT=4)

    samples = tiny.read_jsonl(made["result"].output_dir / "samples.jsonl")
    expected = [
        fmean(s["rewards"]["eight_words"] for s in samples if s["step"] == step) for step in (1, 2)
    ]
    assert min(expected) > 0
    assert list(axes["Training answers"].lines[0].get_ydata()) == pytest.approx(expected)
    assert sum(bar.get_height() for bar in axes["Held-out answers"].patches) == 2 * 4
    scores = [made["eight_words"]("a " * count, False) for count in (4, 8, 12, 30)]
    assert scores == [0.75, 1, 0.75, 0]


def test_from_trl_feeds_its_callback_and_trains_the_loaded_model(run_notebook, model_dir):
    made, _ = run_notebook("from_trl", MODEL=str(model_dir), ROWS=10, HELD_OUT=2)

    steps = made["result"].metrics[1:]
    assert made["history"].by_step == {s["step"]: s["reward/accuracy_reward/mean"] for s in steps}
    assert steps[-1]["epoch"] == 1
    assert any(w.any() for name, w in made["model"].named_parameters() if "lora_B" in name)


def test_preferences_to_ppo_trains_against_the_learnt_reward_alone(run_notebook):
    sizes = {"PAIRS": 200, "HELD_OUT": 16, "SFT_STEPS": 4, "REWARD_MODEL_STEPS": 4, "PPO_STEPS": 2}

    made, axes = run_notebook("preferences_to_ppo", **sizes)

    gaps = [made["taste"](row["chosen"]) - made["taste"](row["rejected"]) for row in made["rows"]]
    assert min(gaps) < 0 < 1 < fmean(gaps)
    assert made["sft"].eval_after["eval/loss"] < made["sft"].eval_before["eval/loss"]
    for line, result in zip(axes["Learnt reward"].lines, made["runs"].values(), strict=True):
        rewards = [metrics["reward/mean"] for metrics in result.metrics if metrics["step"]]
        assert list(line.get_ydata()) == pytest.approx(rewards)
        assert len(rewards) == 2
        assert all(rewards)
    assert len(axes["Reviews before PPO"].collections[0].get_offsets()) == 4 * 16


def is_safe_crossing(prompt, answer, holes):
    start, goal = prompt.removesuffix(":").split(">")
    squares = [start, *(answer or "").split()]
    moves = {
        tuple(ord(y) - ord(x) for x, y in zip(a, b, strict=False)) for a, b in pairwise(squares)
    }
    is_walk = moves <= {(0, 1), (1, 0)} and all(len(square) == 2 for square in squares)
    return is_walk and squares[-1] == goal and holes.isdisjoint(squares)


@pytest.mark.exhaustive
def test_search_with_a_prm_plots_the_accuracy_of_its_solutions(run_notebook):
    sizes = {"SFT_STEPS": 250, "LABELLED_PROBLEMS": 8, "PRM_STEPS": 4, "SAMPLES": [3]}

    made, axes = run_notebook("search_with_a_prm", **sizes, HELD_OUT=40)

    drawn = axes["Held-out problems, with 95% intervals"].containers
    points = {bars.get_label(): bars.lines[0].get_xydata()[0] for bars in drawn}
    folders = {"greedy": "greedy", "best of N": "best_of_n_3", "beam search": "beam_3"}
    for label, folder in folders.items():
        rows = tiny.read_jsonl(made["out"] / folder / "rows.jsonl")
        accuracy = fmean(is_safe_crossing(r["prompt"], r["answer"], made["HOLES"]) for r in rows)
        assert list(points[label]) == pytest.approx([fmean(r["tokens"] for r in rows), accuracy])
    # Which problems so small a solver gets right differs between processors.
    assert any(accuracy > 0 for _, accuracy in points.values())
    assert points["best of N"][0] > 2 * points["greedy"][0]


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_as_one_clean_run_with_its_plots(path):
    cells = code_cells(path)
    outputs = [output for cell in cells for output in cell["outputs"]]
    num_plots = sum("".join(cell["source"]).count("plt.show()") for cell in cells)

    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert sum("image/png" in output.get("data", {}) for output in outputs) == num_plots
    # Errors, warnings and progress bars are of other kinds.
    kinds = {output.get("name", output["output_type"]) for output in outputs}
    assert kinds <= {"stdout", "display_data", "execute_result"}
    assert not re.search(r"WARNING|\\u001b|\\r|vnd\.jupyter\.widget", json.dumps(outputs))
    assert not re.search(r"\s/(home|tmp|Users|work)/", path.read_text().replace('"', " "))
    assert path.stat().st_size < 200_000


def test_the_examples_import_only_public_names():
    sources = [path.read_text() for path in NOTEBOOKS.parent.rglob("*.py")]
    sources += ["".join(c["source"]) for p in NOTEBOOKS.glob("*.ipynb") for c in code_cells(p)]
    imported = {
        (node.module, alias.name)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("thinkrl")
        for alias in node.names
    }

    assert ("thinkrl.reasoning", "Problem") in imported
    for module, name in imported:
        assert name in import_module(module).__all__
