import json
import math

import pytest

from thinkrl import InputError
from thinkrl import registry as tables
from thinkrl.registry import Registry


@pytest.fixture
def registry():
    return Registry("widget", {"loads": "json:loads", "broken": "no_such_module:thing"})


def test_it_is_a_mapping_that_imports_only_what_is_looked_up(registry):
    assert (list(registry), len(registry)) == (["broken", "loads"], 2)
    assert registry["loads"] is json.loads
    assert registry.get("absent") is None
    with pytest.raises(InputError, match=r"no widget named 'laods'\. Did you mean 'loads'"):
        registry["laods"]
    with pytest.raises(InputError, match="Could not import 'no_such_module'"):
        registry["broken"]


def test_a_decorator_adds_a_name_and_cannot_take_anothers(registry):
    for _ in range(2):

        @registry.register("mine")
        def mine(): ...

    assert registry["mine"] is mine
    with pytest.raises(InputError, match="'loads' is taken"):
        registry.register("loads")(mine)


def test_an_installed_package_adds_a_name(registry, tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[thinkrl.widgets]\nroot = math:sqrt\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry["root"] is math.sqrt


@pytest.mark.parametrize("name", [name for name in tables.__all__ if name.endswith("_REGISTRY")])
def test_a_table_is_named_after_its_kind_and_every_entry_imports(name):
    table = getattr(tables, name)
    assert name == f"{table.kind.upper()}_REGISTRY"
    assert all(callable(entry) for entry in table.values())


def test_a_file_can_stand_in_for_a_name(registry, tmp_path):
    path = tmp_path / "mine.py"
    with pytest.raises(InputError, match="There is no file"):
        registry[f"{path}:score"]
    path.write_text("x = 1\n1 / 0\n")
    with pytest.raises(InputError, match=r"ZeroDivisionError.*line 2"):
        registry[f"{path}:score"]
    path.write_text("def score():\n    return 3\n")
    assert registry[f"{path}:score"]() == 3
    with pytest.raises(InputError, match="Did you mean 'score'"):
        registry[f"{path}:scroe"]
