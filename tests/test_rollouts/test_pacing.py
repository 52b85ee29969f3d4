"""Episodes that do not move in lockstep, on the local sampler."""

import random
import threading
import time

import pytest

import thinkrl
from tests import tiny
from tests.test_sampling.test_cache import assert_as_transformers, count_tokens, make_model
from tests.test_sampling.test_local import make_sampler
from thinkrl import InputError
from thinkrl.data.config import DataConfig
from thinkrl.data.records import Row
from thinkrl.environments import Environment, Step
from thinkrl.rollouts.building import build_rollout
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.rollouts.runner import RolloutRequest, Runner
from thinkrl.sampling import Request, SamplingParams


def request_for(on_step, **settings):
    """Six episodes of three turns. `on_step` gets the episode's number and the turn's."""

    class World(Environment):
        def reset(self, row, seed):
            self.number, self.turn = row["number"], 0

        def step(self, message):
            self.turn += 1
            on_step(self.number, self.turn)
            return Step("no" * (1 + self.number) if self.turn < 3 else None)

    config = RolloutConfig.parse({"environment": World, **settings})
    rollout = build_rollout(tiny.make_tokenizer(), DataConfig(), config, None)
    tasks = [rollout.renderer(Row({"prompt": "1+1", "number": n}, f"row {n}")) for n in range(6)]
    return RolloutRequest(rollout, tasks, config.params(), [[n] for n in range(6)])


def traces_of(groups):
    assert not any(episode.failures for (episode,) in groups)
    return [trace for (episode,) in groups for trace in episode.traces]


class OnlySample:
    def __init__(self, sampler):
        self.sample, self.sync_weights = sampler.sample, sampler.sync_weights


@pytest.mark.parametrize(
    ("wrap", "settings"), [(None, {}), (OnlySample, {}), (None, {"thinking_budget": 3})]
)
def test_a_slow_tool_holds_up_only_its_own_episode(wrap, settings):
    model, ended = make_model(), threading.Semaphore(0)
    sampler = make_sampler(model)
    runner = Runner(lambda: wrap(sampler) if wrap else sampler)

    def wait_for_the_others(number, turn):
        if (number, turn) == (0, 1):
            assert all(ended.acquire(timeout=20) for _ in range(5))
        elif turn == 3:
            ended.release()

    traces = traces_of(
        runner.run(request_for(wait_for_the_others, deterministic=False, **settings))
    )

    plain = Runner(lambda: OnlySample(make_sampler(model, fast_path=False)))
    expected = traces_of(plain.run(request_for(lambda *_: None, **settings)))
    assert [trace.token_ids for trace in traces] == [trace.token_ids for trace in expected]
    assert_as_transformers(model, traces)


def test_neither_the_speed_of_tools_nor_an_earlier_rollout_changes_a_bit():
    model = make_model("lfm2")
    sampler, passes = make_sampler(model), count_tokens(model)
    runner, results = Runner(lambda: sampler), []
    sampler.sample([Request((5, 6), SamplingParams(max_new_tokens=2))])

    for slow in (0, 4):
        passes.clear()
        request = request_for(lambda number, _, slow=slow: time.sleep(0.05 * (number == slow)))
        results.append((traces_of(runner.run(request)), [*passes]))

    assert results[0] == results[1]


def test_a_long_turn_holds_up_no_other_episode():
    model, steps = make_model(), []
    sampler, passes = make_sampler(model, stop_tokens=range(2, 12)), count_tokens(model)
    request = request_for(lambda number, turn: steps.append((len(passes), turn)))
    Runner(lambda: sampler).run(request)
    turns = [turn for _, turn in sorted(steps)]
    assert turns != sorted(turns)


class Dawdling(Environment):
    def reset(self, row, seed):
        return None

    def step(self, message):
        time.sleep(random.SystemRandom().random() / 100)
        return Step("no")


def test_a_run_with_an_environment_resumes_exactly_even_after_an_evaluation(config, tmp_path):
    config["rollout"] |= {"environment": Dawdling, "max_turns": 3, "max_new_tokens": 12}
    config["rollout"] |= {"stop": list("0123456789abcdef"), "max_concurrent": 8}
    config["train"] |= {"steps": 2, "save_every": 1, "eval_every": 1}
    whole = thinkrl.train(config, {"train.output_dir": tmp_path / "whole"}, progress=False)

    thinkrl.train(config, {"train.steps": 1}, progress=False)
    resumed = thinkrl.train(config, resume=True, progress=False)

    assert whole.metrics[-1]["rollout/turns"] > 2
    assert tiny.without_times(resumed.metrics) == tiny.without_times(whole.metrics)
    last = "checkpoints/step-000002/tensors-00001-of-00001.safetensors"
    assert (resumed.output_dir / last).read_bytes() == (whole.output_dir / last).read_bytes()


def test_the_new_keys_are_stored_only_when_set_and_refused_where_they_do_nothing():
    assert not {"max_cache_gb", "deterministic"} & RolloutConfig().model_dump().keys()
    for settings in ({"deterministic": False}, {"sampler": "vllm", "max_cache_gb": 1}):
        with pytest.raises(InputError, match="has no effect"):
            RolloutConfig.parse(settings)
