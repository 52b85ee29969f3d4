import asyncio
import math
from dataclasses import replace

import pytest
import torch

from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.data.records import Trace
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.metrics import summarise_rollouts


def build(*entries):
    return WeightedRewards([RewardConfig.model_validate(entry) for entry in entries])


def score(rewards, *episodes):
    return rewards.score([episodes])[0]


def length(completion, scale=1, **row):
    return len(completion) * scale


def only_short(completion):
    return 1 if len(completion) < 3 else None


def test_rewards_are_weighted_and_kept_one_by_one():
    rewards = build({"name": length, "weight": 0.5, "scale": 10}, only_short, length)
    short, long = score(rewards, make_episode("ab"), make_episode("abcd"))
    assert (short.reward, long.reward) == (13, 24)
    assert long.rewards == {"length": 40, "only_short": None, "length_3": 4}


def test_an_episode_that_every_reward_abstains_from_has_no_score():
    (episode,) = score(build(only_short), make_episode("abcd"))
    assert (episode.reward, episode.status) == (None, "finished")


def test_a_function_gets_the_row_and_the_extras_that_it_names():
    seen = []

    def spy(completion, truncated, completion_ids, **row):
        seen.append((completion, truncated, completion_ids, row))

    score(build(spy), make_episode("x", tests=[1, 2], finish_reason="length"))
    assert seen == [("x", True, [8, 9], {"prompt": "q", "tests": [1, 2]})]


def test_trls_form_gets_lists_and_messages_for_chat_rows():
    seen = []

    def spy(prompts, completions, completion_ids, **columns):
        seen.append((prompts, completions, completion_ids, {"gold": columns["gold"]}))
        return torch.tensor([1.0, 2.0])

    chat = [{"role": "user", "content": "q"}]
    scored = score(build(spy), make_episode("x", gold=1), make_episode("y", prompt=chat))
    completions = ["x", [{"role": "assistant", "content": "y"}]]
    assert seen == [(["q", chat], completions, [[8, 9]] * 2, {"gold": [1, None]})]
    assert [episode.reward for episode in scored] == [1, 2]


def test_async_calls_overlap_and_work_inside_a_running_loop():
    barrier = asyncio.Barrier(3)

    async def meet(completion):
        await asyncio.wait_for(barrier.wait(), 10)
        return 1 / int(completion)

    async def notebook_cell():
        return score(build(meet), *map(make_episode, "120"))

    assert [episode.reward for episode in asyncio.run(notebook_cell())] == [1, 0.5, None]


@pytest.mark.parametrize(
    "bad",
    [ZeroDivisionError("boom"), math.nan, math.inf, "1", [1], pytest.param(10**400, id="huge")],
)
def test_a_failure_is_never_a_number(bad, caplog):
    def flaky(completion):
        if completion == "bad" and isinstance(bad, Exception):
            raise bad
        return bad if completion == "bad" else 1

    rewards = build(flaky, length)
    for _ in range(2):
        good, failed = score(rewards, make_episode("ok"), make_episode("bad"))
    assert (good.reward, failed.reward, failed.status) == (3, None, "failed")
    assert list(failed.failures) == ["flaky"]
    assert caplog.text.count("Reward 'flaky' failed on 1 of 2") == 1


def test_a_reward_that_mostly_fails_stops_with_its_row_and_line():
    def broken(completions):
        return {}["gold"]

    place = r"rows\.jsonl, line 3: KeyError: 'gold' \(at .*test_weighted\.py, line \d+\)"
    with pytest.raises(InputError, match=f"Reward 'broken' failed on 1 of 1 .*{place}"):
        score(build(broken), make_episode("x"))


def test_a_list_of_the_wrong_length_is_refused():
    with pytest.raises(InputError, match="one score for each of the 1"):
        score(build(lambda completions: [1, 2]), make_episode("x"))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("maths", "Did you mean 'math'"),
        ({"name": "math", "wieght": 2}, "no option 'wieght'. Did you mean 'weight'"),
        ({"name": "math", "timeout": -1}, "option 'timeout'"),
        ({"name": length, "scael": 2}, "no option 'scael'. Did you mean 'scale'"),
        (lambda text: 1, "needs a parameter named 'completion'"),
        (lambda text="": 1, "neither takes a 'completion' nor returns a function"),
        ({"name": lambda size=1: length, "szie": 2}, "no option 'szie'. Did you mean 'size'"),
        ("math:pi", "not a function"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message):
    with pytest.raises(InputError, match=message):
        build(entry)


def test_a_parameter_without_a_column_is_found_by_the_check():
    with pytest.raises(InputError, match=r"line 3: reward 'lambda'.*it takes 'gold'"):
        build(lambda completion, gold: 1).check(make_episode("x").task)


def test_a_rehearsal_spares_a_reward_that_fails_by_the_answer_or_opts_out():
    def strict(completion):
        return {"yes": 1}[completion]

    task = make_episode("x").task

    def check(rewards):
        rewards.check(task)
        rewards.finish_checks()

    check(build(strict, {"name": lambda completion: 1 / 0, "rehearse": False}))
    with pytest.raises(InputError, match="rehearse: false"):
        check(build(lambda completion: 1 / 0))


def test_a_gold_that_was_reported_as_unreadable_never_stops_a_run():
    rewards, bad = build("math"), make_episode("7", answer="")
    for episode in (make_episode("7", answer="7"), bad):
        rewards.check(episode.task)
    assert [episode.status for episode in score(rewards, bad, bad)] == ["failed"] * 2


def test_what_an_answer_lacks_is_a_failure_and_not_zero():
    with pytest.raises(InputError, match="nor an agent"):
        score(build("environment"), make_episode("x"))
    untokenised = replace(make_episode("x"), traces=(Trace((), ()),))
    with pytest.raises(InputError, match="have no tokens"):
        score(build(lambda completion_ids: list(map(len, completion_ids))), untokenised)


@pytest.mark.parametrize(("value", "weight"), [(1e39, 1), (-1e39, 1), (1e30, 1e9), (1e30, 1e300)])
def test_a_reward_beyond_float32_is_counted_as_unscored(value, weight):
    rewards = build({"name": lambda completion: value * int(completion), "weight": weight})
    fitting, huge = score(rewards, make_episode("0"), make_episode("1"))
    assert (fitting.reward, huge.reward, huge.status) == (0, None, "failed")
    with pytest.raises(InputError, match="failed on 1 of 1"):
        score(rewards, make_episode("1"))


@pytest.mark.parametrize("values", [(1e9, 1e9 + 1), (1e-50, 2e-50)])
def test_rewards_that_float32_cannot_tell_apart_are_a_flat_group(values, caplog):
    group = score(build(lambda completion: values[int(completion)]), *map(make_episode, "01"))
    assert summarise_rollouts([group])["reward/flat_groups"] == 1
    assert "equal in float32" in caplog.text


def test_shares_are_of_the_rows_that_a_reward_applies_to(caplog):
    rewards = build({"name": "exact_match", "only": {"level": 3}})
    rows = [("7", 3), ("8", "3"), ("7", 4), ("7", "three")]
    group = [make_episode(text, answer="7", level=level) for text, level in rows]
    for episode in group:
        rewards.check(episode.task)
    rewards.finish_checks()

    metrics = summarise_rollouts(rewards.score([group]))

    assert (metrics["reward/exact_match/applied"], metrics["reward/abstained"]) == (2, 0.5)
    assert metrics["reward/exact_match/correct"] == 0.5
    assert "No reward applies to 2 of 4 rows" in caplog.text
