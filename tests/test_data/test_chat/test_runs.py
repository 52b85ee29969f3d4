"""Whole runs: TRL's kinds of row, and what is saved for serving."""

import json
import logging
from datetime import date

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

import thinkrl
from tests import tiny
from tests.test_data.test_chat.formats import (
    CALLING,
    PLAIN,
    TOOL,
    asked,
    call,
    example,
    make_tokenizer,
    say,
    shown,
)
from thinkrl.data.chat import template
from thinkrl.training import run as api
from thinkrl.utils.tokenizer import load_tokenizer

ASK, YES, NO = say("user", "Wet?"), say("assistant", "Yes"), say("assistant", "No")
CALLS = [ASK, say("assistant", "", tool_calls=[call({})]), say("tool", "Rain"), YES]


def save(folder, source=PLAIN, **options):
    tokenizer = make_tokenizer(source, **options)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    return tiny.save_model(folder, tokenizer=tokenizer, eos_token_id=None, **sizes)


def describe(model, rows, folder, algorithm="sft", **data):
    path = tiny.write_jsonl(folder.with_suffix(".jsonl"), rows)
    config = {
        "model": {"name": str(model), "device": "cpu"},
        "algorithm": {"name": algorithm, "learning_rate": 1e-2},
        "data": {"train": str(path), "eval": None, **data},
        "train": {"steps": 1, "save_every": 1, "output_dir": str(folder)},
    }
    if algorithm != "grpo":
        return config | {"train": {**config["train"], "batch_size": 2}}
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 2, "max_new_tokens": 2}
    return config | {"rollout": rollout, "rewards": ["tests.tiny:share_of_digits"]}


CHAT = "<user>Wet?<end><assistant>"
PAIR = [CHAT + "{{Yes<end>}}", CHAT + "{{No<end>}}"]
TEXT_PAIR = ["It is{{ wet<end>}}", "It is{{ dry<end>}}"]
TRL_ROWS = {
    "language modelling": ("sft", {"text": "Rain"}, ["R{{ain<end>}}"]),
    "language modelling, chat": ("sft", {"messages": [ASK, YES]}, PAIR[:1]),
    "prompt only": ("grpo", {"prompt": "It is"}, ["It is"]),
    "prompt only, chat": ("grpo", {"prompt": [ASK]}, [CHAT]),
    "prompt and completion": ("sft", {"prompt": "It is", "completion": " wet"}, TEXT_PAIR[:1]),
    "prompt and completion, chat": ("sft", {"prompt": [ASK], "completion": [YES]}, PAIR[:1]),
    "a begun answer": (
        "sft",
        {"prompt": [ASK, say("assistant", "Y")], "completion": [say("assistant", "es")]},
        PAIR[:1],
    ),
    "preference": ("dpo", {"prompt": "It is", "chosen": " wet", "rejected": " dry"}, TEXT_PAIR),
    "preference, chat": ("dpo", {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, PAIR),
    "implicit prompt": ("dpo", {"chosen": "It is wet", "rejected": "It is dry"}, TEXT_PAIR),
    "implicit prompt, chat": ("reward_model", {"chosen": [ASK, YES], "rejected": [ASK, NO]}, PAIR),
    "unpaired": ("kto", {"prompt": "It is", "completion": " wet", "label": True}, TEXT_PAIR[:1]),
    "unpaired, chat": ("kto", {"prompt": [ASK], "completion": [NO], "label": False}, PAIR[1:]),
    "stepwise": (
        "prm",
        {"prompt": "So", "completions": ["a", "b"], "labels": [True, False]},
        ["Soa{{\n}}b{{\n}}"],
    ),
    "tool calling": (
        "sft",
        {"messages": CALLS, "tools": [TOOL]},
        [
            f"<system>{json.dumps([TOOL])}<end>{CHAT}"
            "{{RUN forecast {}<end>}}<tool>Rain<end><assistant>{{Yes<end>}}"
        ],
    ),
    "harmony": (
        "sft",
        {"messages": [say("developer", "Hi"), ASK, {**YES, "thinking": "Hm"}]},
        ["<developer>Hi<end>" + CHAT + "{{<think>\nHm\n</think>\n\nYes<end>}}"],
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), CALLING)


# Each algorithm has one case. The other rows are rendered without a run in the test below.
TRAINED = (
    "tool calling",
    "prompt only, chat",
    "preference",
    "implicit prompt, chat",
    "unpaired",
    "stepwise",
)


@pytest.mark.parametrize(
    "kind", [k if k in TRAINED else pytest.param(k, marks=pytest.mark.exhaustive) for k in TRL_ROWS]
)
def test_each_of_trls_kinds_of_row_trains_its_text(kind, model, tmp_path, monkeypatch):
    """Rows with images are in the tests of vision models. TRL does not wrap a text prompt."""
    (algorithm, row, expected), seen = TRL_ROWS[kind], []
    collate = thinkrl.data.Batch.from_traces
    monkeypatch.setattr(
        thinkrl.data.Batch,
        "from_traces",
        lambda traces, **columns: seen.extend(traces) or collate(traces, **columns),
    )

    result = thinkrl.train(
        describe(model, [row], tmp_path / "run", algorithm, chat=False), progress=False
    )

    texts = [shown(make_tokenizer(), trace) for trace in seen[: len(expected)]]
    assert [text.partition("{{")[0] if algorithm == "grpo" else text for text in texts] == expected
    assert result.model_dir.is_dir()


@pytest.mark.parametrize("kind", [kind for kind in TRL_ROWS if kind not in TRAINED])
def test_each_of_trls_other_kinds_of_row_gives_its_text(kind):
    (algorithm, row, expected), tokenizer = TRL_ROWS[kind], make_tokenizer(CALLING)
    if algorithm == "grpo":
        assert [asked(row, CALLING, chat=False)] == expected
        return
    renderer = {"sft": "demonstrations", "dpo": "pairs", "kto": "labelled"}[algorithm]
    traces = example(tokenizer, row, renderer, chat=False).traces
    assert [shown(tokenizer, trace) for trace in traces] == expected


@pytest.mark.parametrize(
    ("source", "part"),
    [
        pytest.param(None, "", id="a base model"),
        pytest.param(PLAIN, "checkpoints/step-000001", id="no tools, a checkpoint"),
        pytest.param(PLAIN, "", id="no tools", marks=pytest.mark.exhaustive),
        pytest.param(None, "checkpoints/step-000001", marks=pytest.mark.exhaustive),
    ],
)
def test_a_supplied_template_is_saved_with_the_model(source, part, tmp_path):
    base, row = save(tmp_path / "base", source), {"messages": CALLS, "tools": [TOOL]}
    thinkrl.train(describe(base, [row], tmp_path / "run"), progress=False)
    thinkrl.export(tmp_path / "run" / part, tmp_path / "out")

    served, original = AutoTokenizer.from_pretrained(tmp_path / "out"), make_tokenizer(source)

    (trace,) = example(original, row).traces
    whole = served.apply_chat_template(CALLS, tools=[TOOL], tokenize=False)
    assert whole.rstrip() == original.decode(trace.token_ids)
    assert example(served, row).traces == (trace,)


@pytest.mark.parametrize(
    ("source", "row"),
    [(None, {"prompt": "a", "completion": "b"}), (PLAIN, {"messages": [ASK, YES]})],
)
def test_a_template_that_was_not_needed_is_not_saved(source, row, tmp_path):
    config = describe(save(tmp_path / "base", source), [row], tmp_path / "run")
    saved = AutoTokenizer.from_pretrained(thinkrl.train(config, progress=False).model_dir)
    assert saved.chat_template == source


def test_a_run_keeps_its_date_when_it_is_resumed(tmp_path, monkeypatch):
    base = save(tmp_path / "base", "{{ strftime_now('%A') }}" + PLAIN)

    def weights(name, *days):
        config = describe(base, [{"messages": [ASK, YES]}], tmp_path / name)
        for step, day in enumerate(days, 3 - len(days)):
            today = type("Date", (date,), {"today": lambda day=day: date(2025, 1, day)})
            for module in (api, template):
                monkeypatch.setattr(module, "date", today)
            resume = step == len(days) == 2
            thinkrl.train(config, {"train.steps": step}, resume=resume, progress=False)
        return load_file(tmp_path / name / "model/model.safetensors")["model.norm.weight"]

    unbroken = weights("unbroken", 1)
    assert torch.equal(weights("resumed", 1, 2), unbroken)
    assert not torch.equal(weights("later", 2), unbroken)


def test_a_run_that_ignored_its_context_keeps_its_held_out_rows(model, tmp_path, caplog):
    rows = [{"question": f"{n}?", "context": f"{n % 3}!", "output": "Yes"} for n in range(20)]
    config = describe(model, rows, tmp_path / "run", eval="auto")
    thinkrl.train(config, {"data.context": []}, progress=False)
    stored = yaml.safe_load((path := tmp_path / "run/config.yaml").read_text())
    del stored["data"]["context"], stored["data"]["template_date"]
    path.write_text(yaml.safe_dump(stored))

    assert thinkrl.load_config(path).data.context == ()
    thinkrl.train(config, {"train.steps": 2}, resume=True, progress=False)

    assert "not those of the checkpoint" not in caplog.text
    assert "data.context" not in caplog.text


def test_a_run_says_which_columns_it_uses(model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "thinkrl")
    row = {"id": 1, "Task": "Wet?", "context": "Oslo", "response": "Yes", "answer": "No"}
    thinkrl.train(
        describe(model, [row], tmp_path / "run", columns={"prompt": "Task"}), progress=False
    )
    assert (
        "The prompt comes from 'Task', 'context'. The completion comes from 'response'. "
        "Unused columns: 'id', 'answer'."
    ) in caplog.text


def test_text_is_split_as_the_tokenizers_file_says_and_that_file_is_saved(tmp_path):
    base = save(tmp_path / "base")
    own = Tokenizer.from_file(str(base / "tokenizer.json"))
    own.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), own.pre_tokenizer])
    own.save(str(base / "tokenizer.json"))
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"})
    )
    expected = own.encode(text := "Steps:\n\n1. Add.").ids
    assert AutoTokenizer.from_pretrained(base).encode(text) != expected

    config = describe(base, [{"text": text}], tmp_path / "run")
    saved = thinkrl.train(config, progress=False).model_dir

    assert load_tokenizer(str(base)).encode(text) == expected
    assert Tokenizer.from_file(str(saved / "tokenizer.json")).encode(text).ids == expected
    assert AutoTokenizer.from_pretrained(saved).encode(text) == expected


def test_a_users_special_tokens_are_tokens_in_rows_also_in_a_later_run(model, tmp_path):
    row = {"prompt": "a", "completion": "<step>b"}
    config = describe(model, [row], tmp_path / "run")
    saved = thinkrl.train(config, {"model.special_tokens": ["<step>"]}, progress=False).model_dir
    tokenizer = load_tokenizer(str(saved))
    assert example(tokenizer, row).traces[0].completion_ids[0] == len(tokenizer) - 1


@pytest.mark.parametrize("thought", ["", "<think>Hm</think>"])
def test_a_reward_model_reads_reasoning_only_if_it_was_trained_on_it(thought, model, tmp_path):
    row = {"prompt": "Wet?", "chosen": f"{thought}Yes", "rejected": "No"}
    config = describe(model, [row], tmp_path / "run", "reward_model")
    reward = {"name": "reward_model", "model": thinkrl.train(config, progress=False).model_dir}
    rows = [{"prompt": "Wet?", "completion": text} for text in ("Yes", "<think>So</think>Yes")]
    path = tiny.write_jsonl(tmp_path / "scored.jsonl", rows)

    plain, reasoned = (
        line["reward"] for line in thinkrl.score(path, reward, out=tmp_path / "o.jsonl")
    )

    assert (plain == pytest.approx(reasoned, abs=1e-6)) == (not thought)
