import pytest

from thinkrl import InputError, load_config
from thinkrl.config.files import read_config, shipped_configs
from thinkrl.config.train import TrainConfig
from thinkrl.evaluation.config import EvalConfig
from thinkrl.reasoning.runtime import ReasoningConfig
from thinkrl.rollouts.command_config import TRAINING_SECTIONS
from thinkrl.training.schema import Config
from thinkrl.training.trainer import learning_rate_factor

BASE = {"model": "some/model", "algorithm": "grpo"}


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_are_valid(name):
    path = shipped_configs()[name]
    kind = {"eval": EvalConfig, "reasoning": ReasoningConfig}.get(name.partition("/")[0], Config)
    assert kind.from_mapping(read_config(path)).model.name


def test_overrides_are_yaml_and_reach_into_lists_and_short_forms():
    config = load_config(
        {**BASE, "data": {"train": "a/b"}, "rewards": ["math"]},
        [
            "algorithm.learning_rate=1e-5",
            "data.train.subset=main",
            "data.eval=null",
            "rewards.0.timeout=3e1",
            "data.system_prompt=Rule: end with #### 7",
            "rollout.stop=[a=b, c]",
        ],
    )
    assert config.algorithm.learning_rate == 1e-5
    assert (config.data.train.path, config.data.train.subset) == ("a/b", "main")
    assert config.data.eval is None
    assert config.data.system_prompt == "Rule: end with #### 7"
    assert config.rewards[0].model_extra == {"timeout": 30.0}
    assert config.rollout.stop == ("a=b", "c")


def test_a_config_object_can_be_overridden_and_a_dict_is_not_changed():
    values = {**BASE, "rewards": [len], "train": {"steps": 7}}
    config = load_config(load_config(values, {"algorithm.kl_coef": 0.5}), {"train.seed": 3})
    assert (config.algorithm.kl_coef, config.train.steps, config.train.seed) == (0.5, 7, 3)
    assert config.rewards[0].name is len
    assert values == {**BASE, "rewards": [len], "train": {"steps": 7}}


def test_a_config_builds_on_a_file_beside_it_or_on_a_shipped_one(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: grpo\ntrain: {steps: 3, seed: 4}\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain: {steps: 5}\nrewards: [a.py:f]")
    config = load_config(tmp_path / "mine.yaml")
    assert (config.train.steps, config.train.seed, config.algorithm.name) == (5, 4, "grpo")
    assert [reward.name for reward in config.rewards] == ["a.py:f"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.learning_rte=1", r"'algorithm\.learning_rte'\. Did you mean 'learning_rate'"),
        ("train.learning_rate=1", r"Did you mean 'algorithm\.learning_rate'"),
        ("trian.steps=1", "Unknown key 'trian'. Did you mean 'train'"),
        ("algorithm.value_clip=0.2", r"'algorithm\.value_clip'\. It belongs to ppo, vapo"),
        ("algorithm.name=gpro", "Did you mean 'grpo'"),
        ("algorithm.name=json:loads", "not a subclass"),
        ("algorithm={}", "needs a name"),
        ("model={}", r"'model\.name' is required"),
        ("train=3", "train should hold keys"),
        ("train.steps=0", r"train\.steps: .*greater than 0, but is 0"),
        ("train.min_lr_ratio=0.1", "no effect when lr_schedule is constant"),
        ("rollout.temperature=0", "no policy gradient"),
        ("rollout.samples_per_prompt=1", "Use 2 or more"),
        ("data.eval={path: auto, limit: 3}", "'limit' has no effect"),
        ("algorithm={name: grpo, kl_coef: 0, kl_estimator: k2}", "no effect when kl_coef is 0"),
        ("algorithm.gamma=0.9", "'gamma' has no effect with group_mean"),
        ("algorithm.advantage=gae", "only ppo and vapo"),
        ("algorithm.advantage=reward_to_go", "whiten or none"),
        ("algorithm={name: rloo, epochs: 2}", "only for the first update"),
        ("algorithm={name: dapo, objective: sequence_product_clip}", "use sequence_mean"),
        ("algorithm.mismatch_min=3", "below mismatch_max"),
        ("algorithm={name: dpo, kl_coef: 0.1}", r"Unknown key 'algorithm\.kl_coef'"),
        ("algorithm={name: dpo, robust: true}", "no effect when label_smoothing is 0"),
        ("train.batch_size=4", "'batch_size' has no effect under grpo"),
        ("data.overlong=truncate", "Use drop"),
        ("peft={method: ia3, r: 4}", "'r' has no effect under ia3"),
        ("peft={method: adalora, r: 4, initial_r: 4}", "initial_r must be above r"),
        ("format_version=2", "Upgrade ThinkRL"),
        ("train.steps", "not an override"),
        ("train.steps=[", "not valid YAML"),
    ],
)
def test_a_fault_gives_one_line_with_its_place(override, message):
    with pytest.raises(InputError, match=message) as raised:
        load_config(BASE, [override])
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 1\n  steps: 2\n", "line 3: .*'steps' is given twice"),
        ("model: a\n  name: b\n", "line 2: not valid YAML"),
        ("- a\n", "should hold sections"),
        ("extends: config.yaml\n", "extends itself"),
        ("extends: absent.yaml\n", "no config file"),
        ("model: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 1, 1, 1, 1, 1]),
        ({"lr_schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine", "min_lr_ratio": 0.2}, [0.5, 1, 1, 0.88284, 0.6, 0.31716]),
    ],
)
def test_schedules(settings, expected):
    config = TrainConfig(steps=6, warmup_steps=2, **settings)
    factors = [learning_rate_factor(step, config) for step in range(1, 7)]
    assert factors == pytest.approx(expected, abs=1e-5)


def test_an_offline_algorithm_refuses_a_rollout_until_it_is_removed():
    values = {**BASE, "algorithm": "sft", "rollout": {"max_new_tokens": 9}}
    with pytest.raises(InputError, match="rollout=null"):
        load_config(values)
    assert not load_config(values, ["rollout=null"]).is_online


def test_the_other_commands_know_every_section_of_a_training_config():
    assert Config.model_fields.keys() == TRAINING_SECTIONS
