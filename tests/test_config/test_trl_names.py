"""Each of TRL's settings that the manual translates is translated by the error too."""

import re
from pathlib import Path

import pytest

import thinkrl
from thinkrl import InputError

PAGE = (Path(__file__).parents[2] / "docs/trl.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("## Settings")[2].partition("\n## ")[0]
ROWS = [line.split(" | ") for line in TABLE.splitlines() if line.startswith("| `")]
# A setting may have further rows, for particular values.
CASES = {
    name: ours for trl, ours in ROWS[::-1] for name in re.findall(r"`(\w+)", trl.split(":")[0])
}


def message_for(config, section, name):
    with pytest.raises(InputError) as raised:
        thinkrl.load_config(config, {f"{section}{name}": 1})
    return str(raised.value)


@pytest.mark.parametrize("section", ["", "data.", "train.", "algorithm."])
def test_the_hint_names_a_key_from_the_manuals_row(section, config):
    assert len(CASES) > 50
    for name, ours in CASES.items():
        if f"`{section}{name}`" in ours or f"under `{section[:-1]}`" in ours:
            continue
        message = message_for(config, section, name)
        hint = message.partition(f"{name}'.")[2]
        words = re.findall(r"(?:`|^)([\w.-]{4,}(?: to set)?)", ours.lower())
        assert any(word in hint.lower() for word in words), (name, message)


@pytest.mark.parametrize(("algorithm", "key"), [("rloo", "kl_coef"), ("orpo", "odds_coef")])
def test_beta_depends_on_the_algorithm(algorithm, key, model_dir):
    config = {"model": str(model_dir), "algorithm": algorithm}
    assert f"algorithm.{key}" in message_for(config, "algorithm.", "beta")


def test_a_whole_config_of_trls_is_translated_at_once(config):
    with pytest.raises(InputError, match=r"(?s)samples_per_prompt.*train\.epochs"):
        thinkrl.load_config(config | {"num_generations": 4, "num_train_epochs": 1})
