import itertools
import json
import re
from shutil import disk_usage

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification
from transformers.models.llama.modeling_llama import LlamaMLP

import thinkrl
from tests import tiny
from tests.test_integration.servers import settings
from tests.test_integration.stand_in import StandIn
from tests.test_models.test_vision import models as vision
from tests.test_rewards.episodes import make_episode
from thinkrl.data.batch import Batch
from thinkrl.diagnostics.checking.completions import check_completions
from thinkrl.diagnostics.checking.data import DataAudit
from thinkrl.diagnostics.checking.model import SelfTests
from thinkrl.environments import Environment, Step
from thinkrl.environments.calculator import calculator
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies import causal
from thinkrl.models.policies.scalar import ScalarPolicy
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.sampling.token_sampler import SequenceState

LUCK = itertools.cycle([0, 1])


@pytest.fixture
def config(config):
    """Healthy: most answers end within the limit, and the groups come in one step."""
    config["algorithm"]["learning_rate"] = 1e-4
    config["rollout"] = {"prompts_per_step": 8, "samples_per_prompt": 2, "max_new_tokens": 6}
    config["rollout"]["stop"] = list("abcdefghijklm")
    return config


def check(config, **overrides):
    """Return the items by name."""
    result = thinkrl.check(config, {key.replace("__", "."): v for key, v in overrides.items()})
    assert result.passed == all(item.status != "fault" for item in result.items)
    return {item.name: item for item in result.items}


def named(items, status):
    return {name for name, item in items.items() if item.status == status}


def write_config(config, tmp_path):
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    return path


def test_a_healthy_run_passes_and_nothing_is_written(config, cli, tmp_path):
    path = write_config(config, tmp_path)
    before = set(tmp_path.rglob("*"))

    status, out, _ = cli("check", "--config", path, "algorithm.kl_coef=0.1", "train.steps=1000")

    assert (status, set(tmp_path.rglob("*"))) == (0, before)
    assert out.endswith("No faults, and no warnings.\n")
    assert re.findall(r"^ok +(\w.*?)  ", out, re.MULTILINE) == [
        *("data", "columns", "output", "tokens", "cut off", "rewards", "flat groups"),
        *("sampler", "fast path", "KL at start", "update", "time", "memory"),
    ]
    assert "64 usable rows in data.train, of which 6 are held out to evaluate on" in out
    assert "The prompt comes from 'prompt'. Columns that only" in out
    prompt = r"'<bos>' 'u' ':' '\d' '\+' '\d' '=' '<end>' '\\n' 'a' ':'"
    assert re.search(f"read {prompt} TRAINED '", " ".join(out.split()))
    assert "1,000 steps" in out


def test_rows_of_another_file_are_not_said_to_be_held_out(config, tmp_path):
    rows = [{"prompt": f"9+{n}=", "answer": str(9 + n)} for n in range(3)]
    result = thinkrl.check(config, {"data.eval": tiny.write_jsonl(tmp_path / "eval.jsonl", rows)})
    assert "64 usable rows in data.train, and 3 to evaluate on" in result.items[0].text


def test_guesses_about_a_file_are_shown_by_every_check(config, tmp_path):
    lines = ["Übungen März;", "Question ;Answer", *(f"{n}+1=;{n + 1}" for n in range(30))]
    (tmp_path / "rows.csv").write_text("\n".join(lines), encoding="cp1252")

    for _ in range(2):
        result = thinkrl.check(config, {"data.train": str(tmp_path / "rows.csv")})

        encoding, title = (item for item in result.items if item.name == "file")
        assert (encoding.status, title.status) == ("warning", "warning")
        assert "cp1252" in encoding.text
        assert "left out as a title" in title.text


def test_every_bad_row_is_counted_before_any_model_loads(config, cli, tmp_path, no_model_loading):
    rows = [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in range(30)]
    rows[1] = rows[2] = rows[0]
    rows[3], rows[4] = {"prompt": "", "answer": "1"}, {"prompt": "\x1b[2J"}
    rows[5] = rows[6] = {"prompt": "1" * 200, "answer": "1"}
    rows[7]["answer"], rows[8]["prompt"] = "", "1#1="
    lines = [json.dumps(row) for row in rows]
    lines[20], lines[25], lines[29] = "{broken", "[1, 2]", '{"prompt": '
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    config["data"]["eval"] = str(
        tiny.write_jsonl(tmp_path / "eval.jsonl", rows[19:22] + rows[25:26])
    )
    config["rewards"] = ["format", "math"]

    status, out, err = cli("check", "--config", write_config(config, tmp_path))

    assert status == 2
    assert "faults in: bad rows, overlong." in err
    found = {
        name: (kind, int(count), [int(n) for n in re.findall(r"line (\d+)", places)])
        for kind, name, count, places in re.findall(
            r"^(FAULT|WARNING) +(\w.*?) +(\d+) rows? .*((?:\n .*)+)", out, re.MULTILINE
        )
    }
    assert found == {
        "bad rows": ("FAULT", 5, [4, 5, 21]),
        "overlong": ("FAULT", 2, [6, 7]),
        "no gold": ("WARNING", 1, [8]),
        "unknown token": ("WARNING", 1, [9]),
        "duplicates": ("WARNING", 2, [2, 3]),
        "shared": ("WARNING", 2, [1, 3]),
    }
    assert "and 2 more" in out


def fails_on_real_answers(completion):
    return {"42": 1}[completion]


@pytest.mark.parametrize(
    ("overrides", "fault", "advice"),
    [
        ({"rewards": [lambda completion: 0]}, "flat groups", "fix rewards"),
        ({"rewards": [fails_on_real_answers]}, "rewards", "KeyError"),
        ({"rewards": [lambda completion: None]}, "rewards", "not None"),
        ({"algorithm__learning_rate": 0}, "update", "Raise algorithm.learning_rate"),
        ({"train__output_dir": f"{__file__}/run"}, "output", "train.output_dir"),
        ({"model__name": "./absent"}, "run", "there is no folder"),
    ],
)
def test_a_fault_in_the_config_is_found(config, overrides, fault, advice):
    config["rollout"]["samples_per_prompt"] = 8
    items = check(config, **overrides)
    assert named(items, "fault") == {fault}
    assert advice in items[fault].text


@pytest.mark.parametrize(
    ("reward", "status"),
    [
        (lambda completion: len(completion) >= 10, "fault"),
        (lambda completion: next(LUCK), "warning"),
    ],
)
def test_a_limit_that_cuts_every_answer_off_is_found(config, reward, status):
    config["rollout"] = {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 2}
    # At this heat, the likeliest few tokens are all that is drawn, and none of them stops.
    item = check(config, rewards=[reward], rollout__temperature=0.05)["cut off"]
    assert (item.status, item.text[:4]) == (status, "100%")
    assert max(map(len, item.format(80).splitlines())) <= 80
    assert item.format(80).split() == str(item).split()


def test_a_reward_that_fails_on_all_of_its_own_few_rows_is_a_fault(config, tmp_path):
    rows = [{"prompt": f"{n}+1=", "kind": "rare" if n == 0 else "usual"} for n in range(8)]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    config["rewards"].append({"name": fails_on_real_answers, "only": {"kind": "rare"}})
    assert named(check(config, data__eval=None), "fault") == {"rewards"}
    with pytest.raises(thinkrl.InputError, match="failed on 2 of 2"):
        thinkrl.train(config, {"data.eval": None}, progress=False)


def test_unreadable_golds_are_no_fault_as_they_do_not_stop_a_run(config, tmp_path):
    rows = [{"prompt": f"{n}+1=", "answer": "1" * (n < 2)} for n in range(8)]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    config["rewards"] += ["exact_match", lambda completion: next(LUCK)]
    items = check(config, data__eval=None)
    assert (named(items, "fault"), named(items, "warning")) == (set(), {"no gold", "rewards"})


def test_an_update_without_a_gradient_does_not_pass_as_ok(config):
    config["algorithm"] = {"name": "star", "correct_above": 5, "hint": None}
    item = check(config)["update"]
    assert (item.status, "no gradient" in item.text) == ("warning", True)


def test_a_reward_model_with_large_scores_is_not_faulted_for_its_rounding():
    model = tiny.make_model(auto_class=AutoModelForSequenceClassification, num_labels=1)
    model.score.weight.data *= 600
    policy = ScalarPolicy(model, compute_dtype=torch.bfloat16)
    algorithm = ALGORITHM_REGISTRY["reward_model"](policy)
    item = SelfTests(algorithm, Batch.from_mapping(tiny.grouped_rows()), torch.bfloat16).fast_path()
    assert item.status == "ok"
    assert float(re.search(r"differ by (\S+)", item.text)[1]) > 0.15


def test_a_prompt_that_an_environment_completes_may_be_shared(config):
    config["rollout"]["environment"] = {"name": "tools", "tools": [calculator]}
    config["model"] = {"name": "builtin:characters", "device": "cpu"}
    config["model"]["from_scratch"] = {"model_type": "llama", "max_position_embeddings": 4096}
    config["data"] = {"train": {"path": config["data"]["train"], "limit": 2}}
    settings = thinkrl.load_config(config, {"data.eval": config["data"]["train"]})
    items = DataAudit(settings, ModelSource.open(settings.model)).items()
    assert [item.status for item in items if item.name == "shared"] == ["warning"]


def test_evaluating_on_the_training_rows_is_found(config):
    items = check(config, data__eval=config["data"]["train"], algorithm__learning_rate=1)
    assert named(items, "fault") == {"shared"}
    assert "Lower algorithm.learning_rate" in items["update"].text


def test_a_sampler_that_reports_other_logprobs_is_found(config, monkeypatch):
    append = SequenceState.append
    monkeypatch.setattr(SequenceState, "append", lambda d, token, p: append(d, token, p - 0.01))
    items = check(config)
    assert named(items, "fault") == {"sampler"}
    assert "differ by 1.0e-02" in items["sampler"].text


@pytest.mark.parametrize(
    ("spoil", "subject"),
    [(lambda x: 1.05 * x, "scores"), (lambda x: x + 0.1 * (x - x.detach()), "gradients")],
)
def test_a_fast_path_that_differs_is_found(config, monkeypatch, spoil, subject):
    packed = causal.CausalPolicy._score_packed
    monkeypatch.setattr(
        causal.CausalPolicy,
        "_score_packed",
        lambda policy, batch, tree, hidden, want: packed(policy, batch, tree, spoil(hidden), want),
    )
    item = check(config)["fast path"]
    assert item.status == "fault"
    assert subject in item.text.splitlines()[-2]
    assert check(config, model__fast_path=False)["fast path"].status == "skipped"


def test_dropout_that_cannot_be_turned_off_is_found(config, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda m, x: torch.dropout(forward(m, x), 0.5, True))
    assert "KL at start" in named(check(config, algorithm__kl_coef=0), "fault")


def test_a_reference_that_is_not_the_starting_policy_is_found(config, monkeypatch):
    monkeypatch.setattr(
        TransformerPolicy, "frozen_copy", lambda _: causal.CausalPolicy(tiny.make_model(seed=1))
    )
    assert named(check(config, algorithm__kl_coef=0.1), "fault") == {"KL at start"}


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm__name": "vapo", "rollout__samples_per_prompt": 1},
        {
            "algorithm__name": "star",
            "algorithm__correct_above": 0.1,
            "rollout__prompts_per_step": 4,
        },
        {"peft": {"method": "lora", "r": 2}, "model__dtype": "bfloat16", "data__streaming": True},
    ],
)
def test_other_healthy_runs_pass(config, overrides):
    items = check(config, **overrides)
    assert {"data", "sampler", "fast path", "update"} <= named(items, "ok")
    assert not named(items, "fault")


@pytest.mark.parametrize("name", ["dpo", "reward_model"])
def test_an_offline_run_shows_both_answers_and_counts_what_it_cuts(config, tmp_path, name):
    rows = [{"prompt": str(n), "chosen": "yes", "rejected": "no"} for n in range(20)]
    rows[18]["rejected"], rows[19]["rejected"] = "yes", "n" * 40
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    config["data"] |= {"overlong": "truncate", "shuffle": False, "eval": None}
    config["train"]["max_length"] = 20

    items = check(config, algorithm__name=name, rollout=None, rewards=None)

    assert (named(items, "warning"), named(items, "skipped")) == (
        {"overlong", "dropped"},
        {"sampler"},
    )
    assert {"fast path", "KL at start", "update"} <= named(items, "ok")
    assert "19 usable rows" in items["data"].text
    trained = re.findall("TRAINED (.*)", items["tokens"].text)
    assert [text.removesuffix(" '\\n'") for text in trained] == [
        "'y' 'e' 's' '<end>'",
        "'n' 'o' '<end>'",
    ]


@pytest.mark.parametrize(
    ("model_type", "skipped"), [("ouro", set()), ("Dream", {"sampler", "fast path"})]
)
def test_other_families_skip_only_what_does_not_apply(config, model_type, skipped):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
    config["model"] = {"name": "builtin:characters", "device": "cpu"}
    config["model"]["from_scratch"] = {"model_type": model_type, **sizes, **heads}
    config["rollout"]["stop"] = []
    items = check(config, data__chat=False, algorithm__kl_coef=0.1)
    assert (named(items, "fault"), named(items, "skipped")) == (set(), skipped)
    assert {"KL at start", "update"} <= named(items, "ok")


def test_rows_with_images_are_read_and_scored_with_them(config, tmp_path):
    config["model"]["name"] = str(tmp_path / "model")
    vision.save_model(tmp_path / "model", "llava")
    for seed in (1, 2):
        (tmp_path / f"{seed}.png").write_bytes(vision.png(seed))
    rows = [{"prompt": "so?", "image": f"{name}.png"} for name in (1, 2, 2, "absent")]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    items = check(config)
    assert re.fullmatch(r"1 row .*\n.*line 4: .*absent\.png.*", items["bad rows"].text)
    assert re.fullmatch(r"1 row .*\n.*line 3", items["duplicates"].text)

    items = check(config, data__train__limit=2)

    assert {"sampler", "fast path", "KL at start", "update"} <= named(items, "ok")
    assert "'<image>'*" in items["tokens"].text


def test_a_server_is_compared_and_never_sent_weights(config, model_dir, tmp_path):
    other = tiny.save_model(tmp_path / "other", seed=1)
    config["rollout"] |= {"sampler": "vllm", "max_staleness": 1, "max_concurrent": 4}
    for folder, status in ((model_dir, "ok"), (other, "warning")):
        with StandIn(folder) as server:
            assert (
                check(config, rollout__vllm=settings(server).model_dump())["vLLM"].status == status
            )
            assert (server.engine.label, server.engine.group) == ("default", None)
    gone = settings(server, startup_timeout=0.1).model_dump()
    assert named(check(config, rollout__vllm=gone), "fault") == {"vLLM"}


def test_an_earlier_run_and_a_full_disk_are_noticed(config, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: disk_usage(path)._replace(free=10**5))
    assert "train.keep_checkpoints" in check(config)["output"].text
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").touch()
    assert "--resume" in check(config)["output"].text


def test_rows_without_a_reward_and_a_limit_that_most_reach_are_found_or_ignored(config, tmp_path):
    class Endless(Environment):
        def step(self, message):
            return Step("Go on.")

    rows = [{"prompt": f"{n}+1=", "kind": "Sum" if n % 2 else "sum"} for n in range(8)]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    config["data"]["eval"], config["rewards"][0]["only"] = None, {"kind": "sum"}
    config["rollout"] |= {"environment": Endless, "max_turns": 1, "max_new_tokens": 30}

    items = check(config)

    assert named(items, "warning") == {"no reward", "rewards", "out of turns"}
    assert items["no reward"].text.startswith("4 rows")
    assert "line 2: it has {'kind': 'Sum'}" in items["no reward"].text
    ignoring = check(config, train__ignore_diagnoses=["unscored_rows", "out_of_turns"])
    assert named(ignoring, "warning") == set()


@pytest.mark.parametrize(("num_cut_off", "status"), [(5, "ok"), (6, "warning")])
def test_most_answers_being_cut_off_is_a_warning(num_cut_off, status, config):
    endings = ["length"] * num_cut_off + ["stop_token"] * (10 - num_cut_off)
    group = [make_episode("a", finish_reason=ending) for ending in endings]
    assert next(check_completions([group], thinkrl.load_config(config), ())).status == status
