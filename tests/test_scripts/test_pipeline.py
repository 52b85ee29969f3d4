import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests import tiny

SCRIPT = Path(__file__).parents[2] / "examples/rlhf/run.sh"


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.exhaustive
def test_the_classic_pipeline_runs_by_commands_alone(model_dir, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    overrides = ["train.steps=3", "data.train.limit=40", "data.eval_rows=8"]

    subprocess.run(
        [SCRIPT, model_dir, tmp_path, *overrides], env={**os.environ, "PATH": path}, check=True
    )

    first_step = tiny.read_jsonl(tmp_path / "ppo/metrics.jsonl")[1]
    assert first_step["reward/mean"] == first_step["reward/reward_model/mean"] != 0
    assert first_step["value"] != 0
    final, sft = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("final", "sft/model")
    )
    assert 0 < (tiny.flat_weights(final) - tiny.flat_weights(sft)).abs().max() < 0.01
