"""A run that is killed and resumed ends as an unbroken one does, bit for bit.

By default PPO is killed twice. With THINKRL_TEST_ALL=1, five algorithms are each killed four
times; add `-s` to see where.
"""

import os
import random
import signal
import time

import pytest

import thinkrl
from tests import tiny
from tests.test_training.victims import Moment, train_and_die

pytestmark = [pytest.mark.integration, pytest.mark.slow]

ALGORITHMS = {
    "grpo": {"kl_coef": 0.05, "minibatches": 2},
    "ppo": {"kl_target": 0.01, "kl_horizon": 50, "epochs": 2, "critic_learning_rate": 1e-3},
    "vapo": {"critic_warmup_steps": 3, "correct_above": 0.1, "critic_learning_rate": 1e-3},
    "dapo": {},
    "dpo": {},
}
NAMES, NUM_KILLS, STEPS = (ALGORITHMS, 4, 20) if os.getenv("THINKRL_TEST_ALL") else (["ppo"], 2, 8)


def everything_but_times(folder):
    patterns = ("**/*.safetensors", "*samples.jsonl", "checkpoints/best.json")
    files = [path for pattern in patterns for path in folder.glob(pattern)]
    return {
        "metrics": tiny.without_times(tiny.read_jsonl(folder / "metrics.jsonl")),
        "checkpoints": sorted(os.listdir(folder / "checkpoints")),
        **{str(path.relative_to(folder)): path.read_bytes() for path in files},
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_killed_run_resumes_to_the_same_bits(name, config, model_dir, tmp_path):
    config["algorithm"] |= {"name": name, **ALGORITHMS[name]}
    config["rewards"] = ["tests.test_training.victims:Restless"]
    config["train"] |= {"steps": STEPS, "eval_every": 3, "warmup_steps": 2, "lr_schedule": "cosine"}
    if name == "dpo":
        del config["rewards"], config["rollout"]
        pairs = [{"prompt": f"{i}=", "chosen": str(i * 7), "rejected": "so"} for i in range(60)]
        config["data"]["train"] = str(tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs))
    folder, rng = tmp_path / "run", random.Random(name)
    # This loads what the others import lazily, which would otherwise count as a step's time.
    warm_up = {"train.steps": 1, "algorithm": name, "train.output_dir": tmp_path / "warm"}
    thinkrl.train(config, warm_up, progress=False)
    started = time.process_time()
    whole = thinkrl.train(config, {"train.output_dir": tmp_path / "whole"}, progress=False)
    step_seconds = (time.process_time() - started) / STEPS

    for number, step in enumerate(sorted(rng.sample(range(STEPS - 1), NUM_KILLS))):
        if is_in_a_save := number % 2:
            moment = Moment(step, operations=rng.randint(1, 8))
        else:
            moment = Moment(step, cpu_seconds=rng.uniform(1e-3, step_seconds))

        assert train_and_die(config, moment) == -signal.SIGKILL

        left = sorted(path.name for path in folder.glob("checkpoints/*"))
        print(f"\n{name} was killed at {moment}, and left {left}", end="")
        assert not is_in_a_save or any(entry.endswith(".partial") for entry in left)
    thinkrl.train(config, resume=True, progress=False)

    expected = everything_but_times(whole.output_dir)
    assert everything_but_times(folder) == expected
    assert all(line["grad_norm"] > 0 for line in expected["metrics"][4:])
    assert expected["model/model.safetensors"] != (model_dir / "model.safetensors").read_bytes()
