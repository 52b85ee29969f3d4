"""What a release offers stays compatible for good."""

import pytest

from tests.test_release import surface


def test_the_public_surface_is_the_recorded_one(tmp_path):
    stored, current = surface.read(), surface.describe(tmp_path)

    if faults := surface.breaks(stored, current):
        pytest.fail("These changes would break users' work:\n" + "\n".join(faults), pytrace=False)
    if new := sorted(name for name, detail in current.items() if stored.get(name) != detail):
        advice = "These are new or wider. If they are to stay for good, run `make surface`:\n"
        pytest.fail(advice + "\n".join(new), pytrace=False)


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

    assert surface.breaks(stored, stored | harmless | demands) == [
        "config key is new and required",
        "python thinkrl.Old.run is new and abstract",
        "reward old.other is new and required",
    ]


def test_recording_adds_and_never_removes(tmp_path):
    path, both = tmp_path / "surface.txt", {"config a": '{"b": 1}', "reward c": ""}
    surface.record({"reward c": ""}, path)
    surface.record(both, path)
    with pytest.raises(SystemExit, match="config a is gone"):
        surface.record({"reward c": ""}, path)
    assert surface.read(path) == both
