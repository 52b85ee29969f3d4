"""What a program can use breaks only on purpose, and with an upgrade step."""

import pytest

from tests.test_release import surface


def test_no_change_breaks_the_recorded_surface(tmp_path):
    stored, current = surface.read(), surface.describe(tmp_path)

    faults = "\n".join(surface.breaks(stored, current).values())
    assert not faults, f"If users gain, give each an upgrade step and run `make surface`:\n{faults}"


@pytest.mark.parametrize(
    ("old", "new", "is_safe"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, *, b)", "(a=0, b=1)", True),
        ("(a, b)", "(b, a)", False),
        ("(a)", "(renamed)", False),
        ("(a)", "(a, *, b)", False),
        ("(a)", "(a, /)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(*, a=1)", "()", False),
        ("(a, **options)", "(a)", False),
        ("(*runs)", "(out=None, *runs)", False),
        ("", "(a=1)", True),
        ("", "(a)", False),
        ("abstract (a)", "(a)", True),
        ("(a)", "abstract (a)", False),
        ("value", "()", False),
        ("required", "8", True),
        ("8", "required", False),
        ("8", "16", False),
        ('"a" in {a, b}', '"a" in {a, b, c}', True),
        ('"a" in {a, b}', '"a" in {a}', False),
        ('"a" in {a, b}', '"b" in {a, b}', False),
        ('"a"', '"a" in {a, b}', False),
        ("in {grpo, ppo}", "in {grpo}", False),
    ],
)
def test_a_change_is_safe_only_if_it_accepts_all_that_was_accepted(old, new, is_safe):
    assert (not surface.breaks({"name": old}, {"name": new})) == is_safe


def test_only_something_new_may_demand_something_new():
    stored = {"config": "", "reward old": "", "python thinkrl.Old": "()"}
    harmless = {"reward new": "", "reward new.key": "required", "reward old.key": "1"}
    demands = {"reward old.other": "required", "python thinkrl.Old.run": "abstract ()"}
    demands |= {"config key": "required"}

    assert list(surface.breaks(stored, stored | harmless | demands).values()) == [
        "config key is new and required",
        "python thinkrl.Old.run is new and abstract",
        "reward old.other is new and required",
    ]


def test_a_break_is_recorded_only_with_an_upgrade_step_in_the_next_release(tmp_path):
    path, changelog = tmp_path / "surface.txt", tmp_path / "CHANGELOG.md"
    both, step = {"config a.old": '{"b": 1}', "reward c": ""}, "To upgrade: drop `a.old`.\n"
    changelog.write_text(f"## Unreleased\nNo `a.old`.\n## 0.1.0\n{step}")
    surface.record(both, path, changelog)
    with pytest.raises(SystemExit, match="old is gone"):
        surface.record({"reward c": ""}, path, changelog)
    assert surface.read(path) == both

    changelog.write_text(f"## Unreleased\n{step}")
    surface.record({"reward c": ""}, path, changelog)
    assert surface.read(path) == {"reward c": ""}
