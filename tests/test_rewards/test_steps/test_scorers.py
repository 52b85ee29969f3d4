"""Functions, judges and servers as step scorers, and the config that names them."""

import math

import pytest

from tests import tiny
from tests.test_rewards.test_judging.stand_in import StandIn, fault
from tests.test_rewards.test_steps.helpers import build, solution
from thinkrl.rewards.base import Failure
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.utils.errors import InputError


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stand_in = StandIn()
    yield stand_in
    stand_in.shutdown()
    stand_in.server_close()


def test_a_function_rates_each_distinct_prefix_of_each_row_once():
    calls = []

    def rate(steps, scale, **row):
        calls.append(("".join(steps), row["gold"]))
        return scale * (steps[-1] == row["gold"])

    scores = build(rate, scale=0.5).score(
        [
            solution("q", "a", "b", gold="a"),
            solution("q", "a", "c", gold="a"),
            solution("q", "a", "b", gold="b", start=1),
            solution("q", gold="a"),
        ]
    )
    assert scores == [[0.5, 0], [0.5, 0], [0.5], []]
    assert calls == [("a", "a"), ("ab", "a"), ("ac", "a"), ("ab", "b")]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_fault_fails_only_the_solutions_with_that_step(is_async):
    def rate(steps):
        return {"ok": 1, "nan": math.nan, "none": None, "text": "1"}[steps[-1]]

    async def rate_later(steps):
        return rate(steps)

    solutions = [solution("q", "ok", last) for last in ("ok", "nan", "none", "text", "other")]
    fine, *failures = build(rate_later if is_async else rate).score(solutions)
    assert fine == [1, 1]
    for failure, cause in zip(failures, ("nan", "None", "'1'", "KeyError"), strict=True):
        assert cause in failure.reason


def test_a_bare_path_names_a_function_whose_columns_are_checked(tmp_path):
    (tmp_path / "mine.py").write_text("def rate(steps, gold):\n    return len(steps) / gold\n")
    scorer = StepScorerConfig.model_validate(f"{tmp_path}/mine.py:rate").build()
    given = solution("q", "a", "b", gold=4, steps="the row's own")
    scorer.check(given.task)
    assert scorer.score([given]) == [[0.25, 0.5]]
    with pytest.raises(InputError, match=r"data\.columns\.gold=NAME"):
        scorer.check(solution("q").task)


def test_a_function_is_saved_as_its_import_path():
    config = StepScorerConfig.model_validate(tiny.share_of_digits)
    assert config.model_dump(mode="json") == {"name": "tests.tiny:share_of_digits"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("prn", {}, "Did you mean 'prm'"),
        ("prm", {"modle": "m"}, "Did you mean 'model'"),
        ("prm", {}, "'model'"),
        ("math:pi", {}, "not a function"),
        (tiny.share_of_digits, {}, "parameter named 'steps'"),
        (lambda steps, scale=1: 1, {"scal": 2}, "Did you mean 'scale'"),
        (build(lambda steps: 1), {"scale": 2}, "built already"),
    ],
)
def test_a_faulty_section_is_refused(name, options, message):
    with pytest.raises(InputError, match=f"step_scorer .*{message}"):
        build(name, **options)


def test_a_served_judge_sees_the_steps_so_far_and_none_after(server):
    seen = []

    def decide(field, lines):
        seen.append((lines["Prompt"], lines["Reference"], lines["Answer"]))
        return {"a": 10, "b": 4, "c": "unreadable"}[lines["Answer"][-1]]

    server.judge_with(decide)
    scorer = build("judge", url=server.url, model="m", reference_column="gold", retries=0)
    good, bad = scorer.score([solution("q", "a", last, gold="g") for last in "bc"])
    assert good == pytest.approx([1, 1 / 3])
    assert isinstance(bad, Failure)
    assert sorted(seen) == [("q", "g", f"[1] a{rest}") for rest in ("", "\n[2] b", "\n[2] c")]
    with pytest.raises(InputError, match="no column 'gold'"):
        scorer.check(solution("q").task)
    scorer.close()


def test_a_local_judge_gives_one_of_the_ten_ratings(tmp_path):
    tiny.save_model(tmp_path, max_position_embeddings=1024)
    ((score,),) = build("judge", model=str(tmp_path)).score([solution("q", "a", "b", start=1)])
    assert score in [rating / 9 for rating in range(10)]


def test_a_server_is_posted_each_distinct_solution_once(server):
    server.script = [{"scores": [[0.9, 0.1], [0.5], 0.5]}]
    scorer = build("http", url=server.url)
    asked = [solution("q", "a", "b", start=start) for start in (0, 1)]
    asked += [solution("r", "a", "b"), solution("s"), solution("t", "c")]
    whole, last, short, empty, bare = scorer.score(asked)
    scorer.close()
    assert server.bodies == [{"prompts": ["q", "r", "t"], "steps": [["a", "b"], ["a", "b"], ["c"]]}]
    assert (whole, last, empty) == ([0.9, 0.1], [0.1], [])
    assert "list of 2" in short.reason
    assert "list of 1" in bare.reason


@pytest.mark.parametrize(("name", "options"), [("http", {}), ("judge", {"model": "m"})])
def test_a_refused_key_fails_every_solution(name, options, server):
    server.respond = lambda body: (401, fault(401))
    scorer = build(name, url=server.url, **options)
    failures = scorer.score([solution("q", "a"), solution("q", "b")])
    scorer.close()
    assert ["401" in failure.reason for failure in failures] == [True, True]
