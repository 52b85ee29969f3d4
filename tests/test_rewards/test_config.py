"""The forms in which a section can name a reward, a step scorer or an environment."""

from functools import partial

import pytest

from thinkrl import InputError
from thinkrl.environments.base import EnvironmentConfig
from thinkrl.environments.tools import ToolEnvironment
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.math.reward import MathReward
from thinkrl.rewards.steps.config import StepScorerConfig

SECTIONS = [RewardConfig, StepScorerConfig, EnvironmentConfig]


def anything(completion, steps, scale=1):
    return scale


@pytest.mark.parametrize(
    ("section", "name", "saved"),
    [
        *[(section, "own.py:thing", "own.py:thing") for section in SECTIONS],
        (RewardConfig, anything, f"{__name__}:anything"),
        (RewardConfig, MathReward(), "thinkrl.rewards.math.reward:MathReward"),
        (StepScorerConfig, partial(anything, scale=2), f"{__name__}:anything"),
        (EnvironmentConfig, ToolEnvironment, "thinkrl.environments.tools:ToolEnvironment"),
    ],
)
def test_a_bare_name_is_kept_in_python_and_saved_as_text(section, name, saved):
    config = section.model_validate(name)
    assert config == section.model_validate(config) == section(name=name)
    assert config.model_dump()["name"] is name
    assert config.model_dump(mode="json")["name"] == saved


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize("value", [3, ["math"], None])
def test_what_is_no_name_gets_one_message(section, value):
    with pytest.raises(InputError, match=r"^part should hold keys and values, but is [^\n]*$"):
        section.parse(value, "part")
