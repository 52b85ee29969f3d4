import json

import pytest
import yaml

from tests import tiny
from tests.test_integration.stand_in import StandIn
from tests.test_reasoning.scripted import END, TOKENIZER, ScriptedSampler
from thinkrl.config.files import shipped_configs
from thinkrl.reasoning import label_steps as labelling
from thinkrl.utils import output as output_files


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return tiny.save_model(
        folder, tokenizer=TOKENIZER, vocab_size=len(TOKENIZER), max_position_embeddings=1024
    )


@pytest.fixture
def adder(monkeypatch):
    """Stands in for the model: each of its additions is right two times in three."""

    def options(question, steps):
        numbers = [int(n) for n in question.removeprefix("What is ").rstrip("?").split(" + ")]
        total, number = int(steps[-1].split()[-1]) if steps else numbers[0], numbers[len(steps) + 1]
        ending = END if len(steps) == 2 else "\n"
        return [f"{total} + {number} = {total + number + slip}{ending}" for slip in (0, 0, 1)]

    sampler = ScriptedSampler(options, in_turn=False)
    monkeypatch.setattr("thinkrl.rollouts.inference.load_sampler", lambda *_, **__: sampler)
    return sampler


def command(name, config, model, *arguments):
    return (
        name,
        "--config",
        shipped_configs()[f"reasoning/{config}"],
        f"model.name={model}",
        "data.train.limit=200",  # Every row is checked, and the task has thousands.
        *arguments,
    )


@pytest.mark.parametrize(
    "name",
    [
        "cot",
        "tot",
        # Other tests here run the configs of beam and mcts, with a scripted sampler.
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("best_of_n", "beam", "mcts")),
    ],
)
def test_each_shipped_config_runs(name, cli, byte_model, tmp_path):
    status, output, errors = cli(
        *command("reason", name, byte_model, "data.eval_rows=2", "--out", "out")
    )
    assert status == 0, errors
    assert f"{name} on 2 problems" in output
    rows = tiny.read_jsonl(tmp_path / "out/rows.jsonl")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["figures"]["tokens"]["mean"] == (rows[0]["tokens"] + rows[1]["tokens"]) / 2 > 0
    assert rows[0]["prompt"][:12] in (tmp_path / "out/tree.html").read_text()


@pytest.mark.usefixtures("adder")
def test_a_search_with_an_exact_scorer_beats_one_sample(cli, byte_model, tmp_path):
    accuracies = {}
    for name, override in (("cot", "search.samples=1"), ("beam", "search.width=5")):
        cli(*command("reason", name, byte_model, override, "search.budget=999", "--out", name))
        rows = tiny.read_jsonl(tmp_path / name / "rows.jsonl")
        right = [str(eval(row["prompt"][8:-1])) == row["answer"] for row in rows]
        accuracies[name] = json.loads((tmp_path / name / "summary.json").read_text())["figures"][
            "accuracy"
        ]["mean"]
        assert accuracies[name] == sum(right) / 20
    assert accuracies["cot"] < 0.6 < 0.9 < accuracies["beam"]


def test_named_rows_are_all_answered_and_a_question_gets_the_template(
    cli, byte_model, adder, tmp_path
):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "What is 1 + 2 + 3 + 4?"}] * 21)
    assert (
        "on 21 problems"
        in cli(*command("reason", "beam", byte_model, "--data", rows, "--out", "a"))[1]
    )


@pytest.mark.usefixtures("adder")
@pytest.mark.parametrize(
    ("places", "asked"),
    [("{prompt}", "1 + 2 + 3"), ("{The Sum}", "1 + 2 + 3"), ("{a} {b}", "What is 1 + 2 + 3 + 4?")],
)
def test_a_prompt_fills_a_template_that_has_one_place(cli, byte_model, places, asked):
    template = f"data.prompt_template=What is {places} + 4?"
    _, output, errors = cli(*command("reason", "cot", byte_model, template, "-p", asked))
    assert "> What is 1 + 2 + 3 + 4?" in output
    assert ("sent without it" in errors) == (places == "{a} {b}")
    assert ("goes into data.prompt_template" in errors) == (places != "{a} {b}")


@pytest.mark.usefixtures("adder")
def test_one_question_is_answered_without_a_gold(cli, byte_model):
    _, output, _ = cli(*command("reason", "mcts", byte_model, "--prompt", "What is 1 + 2 + 3 + 4?"))
    assert "1 + 2 = 3\n3 + 3 = 6\n6 + 4 = 10\nAnswer: 10\n" in output
    assert "accuracy" not in output


@pytest.mark.integration
def test_a_search_runs_on_a_server(cli, byte_model, tmp_path):
    with StandIn(byte_model) as server:
        vllm = {"url": server.url, "bridge_port": 0}
        served = "rollout=" + json.dumps({"sampler": "vllm", "max_new_tokens": 6, "vllm": vllm})
        status, _, errors = cli(
            *command("reason", "beam", byte_model, served, "-p", "1+1", "--out", "out")
        )
        assert status == 0, errors
        assert any(arguments.get("stop") for _, arguments in server.requests)
    assert tiny.read_jsonl(tmp_path / "out/rows.jsonl")[0]["tokens"] > 0


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("beam", "step_scorer=null", "needs a step_scorer"),
        ("beam", "search.widht=2", "Did you mean 'width'"),
        ("beam", "search.name=baem", "Did you mean 'beam'"),
        ("beam", "rollout.thinking_budget=2", "is for cot"),
        ("tot", "search.max_nodes=2", "no effect unless order is depth"),
        ("cot", "problem=game24", "needs whole numbers"),
        ("cot", "problem=json:JSONDecoder", "not a subclass"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_a_fault_is_named_and_leaves_nothing(cli, byte_model, tmp_path, name, override, message):
    status, _, errors = cli(*command("reason", name, byte_model, override, "--out", "out"))
    assert (status, message in errors, (tmp_path / "out").exists()) == (2, True, False), errors


@pytest.mark.parametrize("method", ["monte_carlo", "omega_prm"])
def test_labelling_goes_on_after_an_interruption_and_trains_a_prm(
    method, cli, byte_model, adder, tmp_path, monkeypatch
):
    monkeypatch.setattr(labelling, "_PROBLEMS_AT_A_TIME", 2)
    settings = f"labelling={{name: {method}, solutions: 4, rollouts: 2}}", "data.train.limit=6"
    label = command("label-steps", "cot", byte_model, *settings, "--out")
    _, output, _ = cli(*label, "whole.jsonl")
    num_tokens, adder.num_tokens = adder.num_tokens, 0
    assert f"and {num_tokens} tokens" in output

    def stop_before_the_second_part_is_counted(path, text, write=output_files.write_output):
        if json.loads(text)["tally"]["problems"] == 4:
            raise KeyboardInterrupt
        write(path, text)

    with monkeypatch.context() as patch:
        patch.setattr(output_files, "write_output", stop_before_the_second_part_is_counted)
        cli(*label, "broken.jsonl")
    assert not (tmp_path / "broken.jsonl").exists()
    assert "other settings" in cli(*label, "broken.jsonl", "train.seed=1")[2]
    progress = tmp_path / "broken.jsonl.progress"
    written = progress.read_text()
    progress.write_text(written.replace('"format_version": 1', '"format_version": 2'))
    assert "newer release" in cli(*label, "broken.jsonl")[2]
    progress.write_text(written)
    adder.num_tokens = 0
    assert cli(*label, "broken.jsonl")[1] == output.replace("whole", "broken")

    assert 0 < adder.num_tokens < num_tokens
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.jsonl", "whole.jsonl"]
    rows = tiny.read_jsonl(tmp_path / "whole.jsonl")
    assert rows == tiny.read_jsonl(tmp_path / "broken.jsonl")
    assert {row["labelled_by"][:6] for row in rows} == {"model:"}
    for row in rows:
        for step, value in zip(row["steps"], row["labels"], strict=True):
            assert not value or eval(step.replace("=", "=="))
    assert cli(*label, "whole.jsonl")[0] == 2
    prm = {
        "model": str(byte_model),
        "algorithm": "prm",
        "data": {"train": "whole.jsonl"},
        "train": {"steps": 1},
    }
    (tmp_path / "prm.yaml").write_text(yaml.safe_dump(prm))
    assert cli("train", "--config", "prm.yaml")[0] == 0
