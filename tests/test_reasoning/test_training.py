"""Training on reasoning: worked advantages, and tiny models that learn."""

import math
import statistics

import pytest
import torch

import thinkrl
from tests import tiny
from tests.test_reasoning.scripted import RENDERER, ScriptedSampler
from tests.test_reasoning.test_search import letters
from thinkrl import InputError
from thinkrl.algorithms.base import Algorithm
from thinkrl.algorithms.step_credit import process_advantages, step_gae
from thinkrl.data.records import Row
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.rollouts.tree_rollout import TreeRollout
from thinkrl.sampling import SamplingParams


def test_a_step_gets_its_own_whitened_reward_or_all_from_there_on():
    mask = torch.tensor([[0, 1, 1, 1], [0, 1, 0, 0]]).bool()
    ends = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 0]]).bool()
    rewards = torch.tensor([[0.0, 0, 3, 2], [0, 1, 0, 0]])
    own, onward = (
        process_advantages(rewards * r, ends, torch.zeros(2), mask, credit)
        for r, credit in ((1, "step"), (torch.tensor([0, 1, 2 / 3, 3 / 2]), "token"))
    )
    assert own.flatten().tolist() == pytest.approx([0, 1, 1, 0, 0, -1, 0, 0])
    assert onward.flatten().tolist() == pytest.approx([0, 1, 1, 1, 0, -1, 0, 0])


def test_gae_over_steps():
    mask = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0]]).bool()
    ends = torch.tensor([[0, 0, 1, 0, 0, 0, 1, 0]]).bool()
    rewards = torch.tensor([[9, 0.25, 0.75, 9, 0, 0, 2, 9]])
    values = torch.tensor([[9, 0.5, 9, 9, 1, 9, 9, 9]])
    advantages, returns = step_gae(rewards, values, ends, mask, gamma=0.5, lam=0.5)
    second = 2 - 1
    first = (1 + 0.5 * 1 - 0.5) + 0.25 * second
    assert advantages.tolist() == [[0, first, first, 0, second, second, second, 0]]
    assert returns.tolist() == [[0, first + 0.5, first + 0.5, 0, 2, 2, 2, 0]]


@pytest.mark.parametrize("scale", ["none", "group_std"])
def test_a_step_gets_its_subtree_over_its_siblings_and_is_trained_once(scale):
    step_ids = torch.tensor([[0, 1, 1, 2], [0, 1, 1, 3], [0, 1, 1, 4], [0, 5, 5, 0]])
    rows = {
        "input_ids": step_ids + 4,
        "loss_mask": step_ids > 0,
        "step_ids": step_ids,
        "rewards": [1, 0, None, 0],
        "group_ids": [0] * 4,
    }
    grpo = ALGORITHM_REGISTRY["grpo"](
        tiny.make_model(), advantage="siblings", advantage_scale=scale
    )
    batch = grpo.prepare(rows)
    # Step 1 is worth 1/2 and step 5 nothing, so their mean is 1/4.
    expected = torch.tensor([[0, 0.25, 0.25, 0.5], [0, 0, 0, -0.5], [0] * 4, [0, -0.25, -0.25, 0]])
    spread = 1 if scale == "none" else math.sqrt(1 / 3)
    torch.testing.assert_close(batch["advantages"], expected / spread, atol=1e-5, rtol=0)
    assert torch.equal(batch["loss_mask"], expected != 0)
    weights = grpo.weigh(batch)["loss_weights"]
    assert weights[weights > 0].tolist() == [1 / 6] * 6


def test_a_tree_rollout_samples_each_shared_step_once():
    sampler, task = ScriptedSampler(letters), RENDERER(Row({"prompt": "q"}, ""))
    (group,) = TreeRollout(RENDERER, "\n", 2)([task], sampler, SamplingParams(), [range(8)])
    codes = [f"{a}{b}{c}" for a in "12" for b in "12" for c in "12"]
    assert [episode.completion[-3:] for episode in group] == codes
    assert [len(call) for call in sampler.calls] == [2, 4, 8]
    steps = {}
    for (trace,) in (episode.traces for episode in group):
        assert [bool(number) for number in trace.step_ids] == list(trace.loss_mask)
        for number in set(trace.step_ids) - {0}:
            end = len(trace.step_ids) - trace.step_ids[::-1].index(number)
            assert steps.setdefault(number, trace.token_ids[:end]) == trace.token_ids[:end]
    assert len(steps) == 2 + 4 + 8


@pytest.fixture(scope="module")
def stepper(tmp_path_factory):
    """A random model that often starts a new line."""
    folder, tokenizer = tmp_path_factory.mktemp("stepper"), tiny.make_tokenizer()
    model = tiny.make_model("phi", initializer_range=0.05)
    with torch.no_grad():
        model.lm_head.bias[tokenizer.convert_tokens_to_ids("\n")] = 2.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train(config, model, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    settings = {"model.name": model, "data.eval": None, "train.steps": 30, "train.save_every": None}
    settings |= {"rollout.step_separator": "\n", "rollout.samples_per_prompt": 8}
    return thinkrl.train(config, settings | overrides, progress=False)


def gain(result, metric):
    values = [line[metric] for line in result.metrics]
    return statistics.mean(values[-5:]) - statistics.mean(values[:5])


def digits_in_step(steps):
    return sum(map(str.isdigit, steps[-1])) / len(steps[-1])


@pytest.mark.parametrize(
    ("algorithm", "credit"),
    [
        ("grpo", "token"),
        ("ppo", "step"),
        pytest.param("grpo", "step", marks=pytest.mark.exhaustive),
        pytest.param("ppo", "token", marks=pytest.mark.exhaustive),
    ],
)
def test_a_model_learns_from_step_rewards_alone(config, stepper, algorithm, credit):
    settings = {"algorithm__name": algorithm, "algorithm__step_credit": credit}
    result = train(
        config, stepper, rewards=[lambda completion: 0], step_scorer=digits_in_step, **settings
    )
    assert gain(result, "reward/steps/mean") > 0.2
    assert result.metrics[0]["reward/steps/count"] > 1.2


def test_the_weight_of_step_rewards_acts(config, stepper, tmp_path):
    settings = {"step_scorer": digits_in_step, "train__steps": 1, "algorithm__step_reward_coef": 0}
    norms = [
        train(config, stepper, train__output_dir=tmp_path / str(i), **own).metrics[0]["grad_norm"]
        for i, own in enumerate(
            [{"train__steps": 1}, settings, settings | {"algorithm__step_reward_coef": 1}]
        )
    ]
    assert norms[0] == norms[1] != norms[2]


def test_a_step_scorer_that_keeps_failing_stops_the_run(config, stepper):
    with pytest.raises(InputError, match=r"step_scorer failed on \d+ of 24 .*ZeroDivisionError"):
        train(config, stepper, step_scorer=lambda steps: 1 / 0)


def test_a_model_learns_from_the_tree_rollout(config, stepper, monkeypatch):
    def learn(algorithm, batch, original=Algorithm.learn):
        logprobs = algorithm.logprobs(batch)
        torch.testing.assert_close(logprobs, batch["sampler_logprobs"], atol=1e-4, rtol=0)
        return original(algorithm, batch)

    monkeypatch.setattr(Algorithm, "learn", learn)
    result = train(config, stepper, rollout__tree_width=2, algorithm__advantage="siblings")
    assert gain(result, "reward/mean") > 0.2


def starts_with_a_digit(completion):
    return float(completion[:1].isdigit())


def test_star_learns_from_its_own_correct_answers(config, stepper):
    settings = {
        "algorithm__name": "star",
        "algorithm__hint": None,
        "rollout__stop": list(tiny.CHARACTERS),
    }
    result = train(config, stepper, rewards=[starts_with_a_digit], **settings)
    assert gain(result, "reward/mean") > 0.2


def test_star_retries_unsolved_problems_with_a_hint_that_it_does_not_train_on(
    config, stepper, monkeypatch
):
    asked, trained, tokenizer = [], [], tiny.make_tokenizer()
    sample, learn = thinkrl.sampling.LocalSampler.sample, Algorithm.learn

    def record_requests(sampler, requests):
        asked.extend(tokenizer.decode(request.prompt_ids) for request in requests)
        return sample(sampler, requests)

    def record_batch(algorithm, batch):
        trained.extend(map(tokenizer.decode, batch.sequences()))
        return learn(algorithm, batch)

    monkeypatch.setattr(thinkrl.sampling.LocalSampler, "sample", record_requests)
    monkeypatch.setattr(Algorithm, "learn", record_batch)
    settings = {
        "algorithm__name": "star",
        "algorithm__hint": "it is {answer}",
        "rollout__stop": list(tiny.CHARACTERS),
    }

    result = train(
        config, stepper, rewards=[starts_with_a_digit], rollout__samples_per_prompt=2, **settings
    )

    assert gain(result, "reward/mean") > 0.2
    samples = tiny.read_jsonl(result.output_dir / "samples.jsonl")
    firsts = [sample for sample in samples if "notes" not in sample]
    unsolved = [
        a["prompt"]
        for a, b in zip(firsts[::2], firsts[1::2], strict=True)
        if not a["reward"] + b["reward"]
    ]
    hinted = [
        f"{prompt}\n\nit is {eval(prompt[:-1])}<end>\na:" for prompt in unsolved for _ in "12"
    ]
    assert [text.partition("u:")[2] for text in asked if "it is" in text] == hinted
    assert any(sample["reward"] for sample in samples if "notes" in sample)
    assert not any("it is" in text for text in trained)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rollout.tree_width": 2}, "go together"),
        ({"algorithm.advantage": "siblings"}, "go together"),
        ({"algorithm.name": "gspo", "algorithm.advantage": "siblings"}, "a token objective"),
        (
            {"algorithm.advantage": "siblings", "algorithm.aggregation": "sequence_mean"},
            "share steps",
        ),
        ({"algorithm.step_credit": "step"}, "no effect without a step_scorer"),
        ({"algorithm.name": "star", "step_scorer": "equations"}, "no use for step rewards"),
        ({"rollout.environment": "calculator", "step_scorer": "equations"}, "works with neither"),
        (
            {"algorithm.name": "star", "algorithm.hint": "{answr}"},
            "line 1, with its hint.*'answer'",
        ),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_a_pairing_that_cannot_work_is_refused(config, overrides, message):
    with pytest.raises(InputError, match=message):
        thinkrl.train(config, overrides)
