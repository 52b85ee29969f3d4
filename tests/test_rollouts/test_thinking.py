import pytest
import torch

from tests import tiny
from tests.test_reasoning.scripted import RENDERER, TOKENIZER, scorer_of
from tests.test_rollouts.scripted import Reciter
from thinkrl import InputError
from thinkrl.data.batch import Batch
from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row, Trace
from thinkrl.models import CausalPolicy
from thinkrl.reasoning import split_thought
from thinkrl.rollouts.building import build_rollout
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.rollouts.step_rewards import StepScoredRollout
from thinkrl.rollouts.steps import split_steps
from thinkrl.rollouts.thinking import BudgetedSampler
from thinkrl.sampling import LocalSampler, Request, SamplingParams


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think> a </think> b", ("a", "b")),
        ("a</think>b", ("a", "b")),
        ("<think>a", ("a", "")),
        ("b", ("", "b")),
    ],
)
def test_a_thought_is_taken_apart(text, parts):
    assert split_thought(text) == parts


@pytest.mark.parametrize(
    ("first", "text"),
    [
        ("<think>hmmmmmmmmm", "<think>hmmmmmmmm\nI must answer now.\n</think>\n\nThe answer is 7"),
        ("hmmmmmmmmmmmmmmmm", "hmmmmmmmmmmmmmmm\n\nThe answer is 7"),
        ("<think></think>It", "<think></think>I 7"),
        ("<think>", "<think>"),
    ],
)
def test_the_budget_closes_a_thought_and_its_tokens_stay_out_of_the_loss(first, text):
    config = RolloutConfig(thinking_budget=16, max_new_tokens=70)
    rollout = build_rollout(TOKENIZER, DataConfig(), config, None)
    sampler = Reciter(TOKENIZER, [first, " 7"])
    ((episode,),) = rollout(
        [rollout.renderer(Row({"prompt": "q"}, ""))], sampler, config.params(), [[0]]
    )
    assert (episode.completion, episode.status) == (text, "finished")
    assert episode.completion_ids == sampler.said


def test_the_log_probs_after_an_interruption_are_the_models():
    policy, tokenizer = CausalPolicy(tiny.make_model()), tiny.make_tokenizer()
    sampler = BudgetedSampler(LocalSampler(policy, tokenizer, stop_tokens=()), tokenizer, 5)
    traces = sampler.sample([Request((4, 5), SamplingParams(max_new_tokens=24), s) for s in (0, 1)])
    batch = Batch.from_traces(traces)
    assert batch["loss_mask"].int().tolist() == [[0] * 2 + [1] * 5 + [0] * 15 + [1] * 4] * 2
    expected, _ = tiny.score_one_by_one(policy.model, batch)
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=1e-4, rtol=0)


def test_a_budget_must_leave_room_for_the_final_answer():
    with pytest.raises(InputError, match=r"Raise rollout\.max_new_tokens"):
        build_rollout(TOKENIZER, DataConfig(), RolloutConfig(thinking_budget=250), None)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("a\n\nb\nc\n\nd", ["a\n\n", "b\nc\n\n", "d"]),
        ("\n\né\n\n\n\nb\n\n\n", ["\n\né\n\n", "\n\nb\n\n\n"]),
        ("", [""]),
    ],
)
def test_steps_cover_every_token_once(text, steps):
    written = TOKENIZER.encode(f"{text}<|end|>")
    trace = Trace((9, *written), (False,) + (True,) * len(written), finish_reason="stop_token")
    spans = split_steps(TOKENIZER, trace, "\n\n")
    assert [span.text for span in spans] == steps
    assert [t for span in spans for t in trace.token_ids[span.start : span.stop]] == written


def test_worked_examples_come_before_the_prompt_but_are_not_part_of_the_task():
    shots = {"examples": [{"prompt": "1+1=", "completion": "2"}], "system_prompt": "Add."}
    row = Row({"prompt": "2+2="}, "")
    chat = [("system", "Add."), ("user", "1+1="), ("assistant", "2"), ("user", "2+2=")]
    spelt_out = Row({"prompt": [{"role": role, "content": text} for role, text in chat]}, "")

    task = PromptRenderer(TOKENIZER, DataConfig(**shots), None, 1)(row)
    as_text = PromptRenderer(TOKENIZER, DataConfig(**shots, chat=False), None, 1)(row)

    assert (task.prompt_ids, len(task.messages)) == (RENDERER(spelt_out).prompt_ids, 2)
    assert TOKENIZER.decode(as_text.prompt_ids) == "Add.\n\n1+1=2\n\n2+2="


def test_an_interrupted_step_keeps_its_reward():
    config = RolloutConfig(thinking_budget=3, max_new_tokens=70)
    rollout = build_rollout(TOKENIZER, DataConfig(), config, None)
    rollout = StepScoredRollout(rollout, scorer_of(lambda steps: len(steps) / 4), "\n\n")
    sampler = Reciter(TOKENIZER, ["hmmm", " 7"])
    batch = Batch.from_groups(
        rollout([rollout.renderer(Row({"prompt": "q"}, ""))], sampler, config.params(), [[0]])
    )
    assert batch["step_rewards"][batch["step_ends"] & batch["loss_mask"]].tolist() == [0.25, 0.5]
