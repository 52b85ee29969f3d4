"""The lines that a run ends with count and round as its report does."""

from thinkrl.scripts.train import summarise_run
from thinkrl.training.result import TrainResult


def evaluation(math, truncated):
    means = {"eval/reward/math/mean": math, "eval/reward/format/mean": 1.0}
    failures = {"eval/reward/math/failures": 0, "eval/reward/format/failures": 0}
    shares = {"eval/truncated": truncated, "eval/out_of_turns": 0.25, "eval/unscored": 0}
    return {"eval/reward": math + 1, **means, **failures, **shares}


def samples(*rewards):
    return [
        {"prompt": f"q{n}", "completion": "a", "reward": reward, "status": "finished"}
        for n, reward in enumerate(rewards)
    ]


def test_shares_are_percentages_and_a_completion_without_a_score_is_not_compared(tmp_path):
    before, after = samples(None, 0, 1, 1), samples(1, 1, None, 1 + 1e-7)
    evaluations = evaluation(0.0625, 0.8125), evaluation(0.5, 0)

    lines = summarise_run(TrainResult(tmp_path, tmp_path, [], *evaluations, before, after))

    assert lines.splitlines()[1:8] == [
        "Held-out reward: 1.063 before, 1.500 after",
        "  Reward 'math': 0.063 before, 0.500 after",
        "  Reward 'format': 1.000 before, 1.000 after",
        "Completions cut off: 81.3% before, 0% after",
        "Out of turns: 25% before, 25% after",
        "Of 2 completions, 1 got better and 0 got worse. One that got better:",
        "  Prompt: q1",
    ]
