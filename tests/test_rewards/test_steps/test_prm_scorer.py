"""Each kind of PRM, against transformers alone on the text that its authors publish."""

import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers
from transformers import AutoModelForSequenceClassification, LlamaTokenizer, Qwen2Tokenizer

import thinkrl
from tests import tiny
from tests.test_rewards.test_steps.helpers import TOKENIZER, build, solution
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.rewards.base import Failure
from thinkrl.utils.errors import InputError

KA, I = "\N{CYRILLIC SMALL LETTER KA}", "\N{CYRILLIC SMALL LETTER I}"  # noqa: E741
SOLUTIONS = [("1+2?", "a - b", "c + d.", "e"), ("1+2?", "a - b", "f"), ("3?", "g")]
CLASSIFIER = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def bpe(alphabet, merges):
    tokens = [*alphabet, *map("".join, merges)]
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


def sentencepiece_tokenizer():
    alphabet = ["<unk>", "<s>", "</s>", "▁", KA, I, *tiny.CHARACTERS.replace(" ", "")]
    merges = [("▁", KA), (f"▁{KA}", I), ("▁", "+"), ("▁", "-")]
    return LlamaTokenizer(**bpe(alphabet, merges), add_bos_token=True)


def qwen_tokenizer():
    merges = [("Ġ" + "Ċ" * count, "Ċ") for count in range(5)] + [("Ġ", "+"), ("Ġ", "-")]
    tokenizer = Qwen2Tokenizer(**bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<extra_0>"], special_tokens=True)
    tokenizer.chat_template = CHATML
    return tokenizer


def assert_scores(scorer, expected):
    actual = scorer.score([solution(*s) for s in SOLUTIONS] + [solution(*SOLUTIONS[0], start=2)])
    assert actual == [pytest.approx(row, abs=1e-5) for row in (*expected, expected[0][2:])]
    assert [len(row) for row in actual] == [3, 2, 1, 1]


@pytest.fixture(scope="module")
def prm_dir(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("prm"), **CLASSIFIER))


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, "u:{}<end>\na:"),
        ({"chat": False, "system_prompt": "s", "max_tokens_per_microbatch": 1}, "s\n\n{}"),
    ],
)
def test_a_trained_prm_is_read_at_the_end_of_each_step(prm_dir, options, start):
    model = tiny.make_model(**CLASSIFIER).eval()

    def last(prompt, steps):
        ids = TOKENIZER.encode(start.format(prompt) + "\n".join(steps) + "\n")
        return model(torch.tensor([ids])).logits.sigmoid().item()

    expected = [[last(p, steps[: n + 1]) for n in range(len(steps))] for p, *steps in SOLUTIONS]
    assert_scores(build("prm", model=prm_dir, **options), expected)


@pytest.mark.parametrize(
    ("name", "architecture", "make_tokenizer", "tag", "separator", "space"),
    [
        ("math_shepherd", "mistral", sentencepiece_tokenizer, f" {KA}{I}", "\n", "▁"),
        ("openr", "qwen2", qwen_tokenizer, " \n\n\n\n\n", " ", "Ġ"),
    ],
    ids=["math_shepherd", "openr"],
)
def test_a_tag_format(name, architecture, make_tokenizer, tag, separator, space, tmp_path):
    tokenizer = make_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "sliding_window": None}
    tiny.save_model(tmp_path, architecture, tokenizer, **sizes)
    model, expected = tiny.make_model(architecture, **sizes).eval(), []
    signs = tokenizer.convert_tokens_to_ids([f"{space}+", f"{space}-"])
    for prompt, *steps in SOLUTIONS:
        ids = torch.tensor(tokenizer.encode(f"{prompt} {separator.join(s + tag for s in steps)}"))
        expected.append(model(ids[None]).logits[0][ids == ids[-1]][:, signs].softmax(1)[:, 0])
    scorer = build("prm", model=str(tmp_path), format=name)

    assert_scores(scorer, [scores.tolist() for scores in expected])
    (scores,) = scorer.score([solution("q", f"a{tag}{separator}b", "")])
    assert len(scores) == 2


def test_the_qwen_format_needs_no_remote_code(tmp_path):
    tokenizer = qwen_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 256}
    tiny.save_model(tmp_path, "qwen2", tokenizer, **sizes)
    trunk = tiny.make_model("qwen2", **sizes).model.eval()
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    config = json.loads((tmp_path / "config.json").read_text())
    config["architectures"] = ["Qwen2ForProcessRewardModel"]
    config["auto_map"] = {"AutoConfig": "absent.Config", "AutoModel": "absent.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"lacks score\.0"):
        build("prm", model=str(tmp_path)).score([solution("q", "a")])
    weights = load_file(tmp_path / "model.safetensors") | head.state_dict(prefix="score.")
    save_file(weights, tmp_path / "model.safetensors")
    system, expected = "Please reason step by step, and put your final answer within \\boxed{}.", []
    for prompt, *steps in SOLUTIONS:
        turns = {"system": system, "user": prompt, "assistant": "<extra_0>".join([*steps, ""])}
        chat = [{"role": role, "content": content} for role, content in turns.items()]
        ids = torch.tensor(tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False)))
        at_tags = trunk(ids[None])[0][0, ids == tokenizer.convert_tokens_to_ids("<extra_0>")]
        expected.append(head(at_tags).softmax(1)[:, 1].tolist())

    assert_scores(build("prm", model=str(tmp_path)), expected)


@pytest.mark.parametrize(
    "peft",
    [None, pytest.param({"method": "lora", "r": 4}, marks=pytest.mark.exhaustive)],
    ids=["whole", "lora"],
)
def test_a_prm_learns_and_its_scorer_gives_the_loss_that_the_run_saw(peft, config, tmp_path):
    rng, rows = random.Random(0), []
    for number in range(420):
        labels = [rng.random() < 0.7 for _ in range(3)]
        steps = [rng.choice("12" if label else "ab") for label in labels]
        rows.append({"prompt": f"{number // 4}=", "steps": steps, "labels": labels})
    del config["rewards"], config["rollout"]
    config["peft"] = peft
    config["algorithm"] = {"name": "prm", "learning_rate": 1e-2 if peft else 3e-3}
    config["data"] = {
        "train": tiny.write_jsonl(tmp_path / "train.jsonl", rows[:400]),
        "eval": tiny.write_jsonl(tmp_path / "eval.jsonl", rows[400:]),
    }

    result = thinkrl.train(config, {"train.steps": 20, "train.save_every": None})

    after = result.eval_after
    assert after["eval/accuracy"] > after["eval/majority_accuracy"] + 0.1
    solvable = {row["prompt"] for row in rows[400:] if all(row["labels"])}
    assert after["eval/best_of_n_accuracy"] == len(solvable) / 5
    assert after["eval/best_of_n_accuracy"] > after["eval/random_pick_accuracy"]
    scorer = build("prm", model=str(result.output_dir / "model"))
    scores = torch.tensor(scorer.score([solution(r["prompt"], *r["steps"]) for r in rows[400:]]))
    likelihoods = torch.where(torch.tensor([r["labels"] for r in rows[400:]]), scores, 1 - scores)
    loss = -statistics.fmean(likelihoods.log().flatten().tolist())
    assert loss == pytest.approx(after["eval/loss"], rel=1e-3)


def test_a_shared_prefix_is_computed_once(prm_dir, monkeypatch):
    scorer, sizes, original = build("prm", model=prm_dir), [], TransformerPolicy.hidden_states
    scorer.score([solution("q", "a")])

    def counted(self, token_ids, *rest):
        sizes.append(len(token_ids))
        return original(self, token_ids, *rest)

    monkeypatch.setattr(TransformerPolicy, "hidden_states", counted)
    scorer.score([solution("q", "abc", last, start=1) for last in "xyy"])
    assert sizes == [len(TOKENIZER.encode("u:q<end>\na:abc\n")) + len("x\ny\n")]


def test_threads_get_the_scores_of_one(prm_dir):
    calls = [[solution("q" * size, "a", "b"), solution("r", "c" * size)] for size in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(build("prm", model=prm_dir).score, calls))
    assert together == list(map(build("prm", model=prm_dir).score, calls))


def test_only_the_solution_that_is_too_long_fails(prm_dir):
    scorer = build("prm", model=prm_dir, chat=False)
    long, empty, fitting = scorer.score(
        [solution("q", "a" * 126), solution("q"), solution("q", "a" * 125)]
    )
    assert long == Failure("the text has 129 tokens, and the PRM takes 128")
    assert (empty, len(fitting)) == ([], 1)


def test_no_weights_load_until_there_is_a_step_to_score(prm_dir, monkeypatch):
    monkeypatch.setattr("thinkrl.models.loading.source.ModelSource.load", None)
    assert build("prm", model=prm_dir).score([solution("q", "a", start=1)]) == [[]]


def test_a_model_of_the_wrong_kind_is_refused(prm_dir, model_dir, tmp_path):
    tiny.save_model(tmp_path, **CLASSIFIER | {"num_labels": 3})
    for model, options, message in [
        (model_dir, {}, "set format to math_shepherd or openr"),
        (model_dir, {"format": "openr"}, "to be one token"),
        (model_dir, {"format": "openr", "chat": True}, "plain text"),
        (prm_dir, {"format": "openr"}, "takes no format"),
        (tmp_path, {}, "several classes"),
    ]:
        with pytest.raises(InputError, match=f"step_scorer 'prm': .*{message}"):
            build("prm", model=str(model), **options)
