"""Checkpoints alone: the background write, damage, and what is kept."""

import json
import os
import threading
import weakref

import pytest
import torch

from thinkrl import InputError, ThinkRLError
from thinkrl.training.saving import checkpoint_files
from thinkrl.training.saving.checkpoint_files import has_room_for
from thinkrl.training.saving.checkpoints import Best, Checkpoints


def names(folder):
    return sorted(os.listdir(folder))


def save(checkpoints, step, **metrics):
    is_best = checkpoints.rate(step, {f"eval/{name}": value for name, value in metrics.items()})
    checkpoints.save(step, {"step": step, "weights": torch.full((100,), float(step))})
    checkpoints.wait()
    return is_best


@pytest.fixture
def slow_disk(monkeypatch):
    """Holds each write back until it is set. `tensors` has weak references to what was written."""
    ready, write = threading.Event(), checkpoint_files.save_file
    ready.tensors = []

    def save_file(tensors, path):
        assert ready.wait(60)
        ready.tensors += map(weakref.ref, tensors.values())
        write(tensors, path)

    monkeypatch.setattr(checkpoint_files, "save_file", save_file)
    return ready


def test_a_state_may_change_while_it_is_written(tmp_path, slow_disk):
    checkpoints, weights, history = Checkpoints(tmp_path, keep=1), torch.ones(3), [1]
    sharded = torch.ones(2)

    checkpoints.save(1, {"weights": weights, "gathered": lambda: sharded, "history": history})
    weights += 1
    sharded += 1
    history.append(2)
    assert checkpoints.find_latest() is None
    slow_disk.set()
    checkpoints.wait()

    state = checkpoints.load_latest()
    assert (state["weights"].tolist(), state["gathered"].tolist()) == ([1, 1, 1], [1, 1])
    assert state["history"] == [1]
    assert [copy() for copy in slow_disk.tensors] == [None, None]


def test_without_room_for_a_copy_the_save_is_waited_for(tmp_path, slow_disk, monkeypatch):
    assert (has_room_for(1000), has_room_for(2**60)) == (True, False)
    monkeypatch.setattr(checkpoint_files, "has_room_for", lambda _: False)
    weights = torch.ones(3)
    monkeypatch.setattr(torch.Tensor, "clone", lambda _: pytest.fail("it was copied"))
    threading.Timer(0.05, slow_disk.set).start()

    Checkpoints(tmp_path, keep=1).save(1, {"weights": weights})

    assert names(tmp_path) == ["step-000001"]


def test_an_abandoned_write_never_appears(tmp_path, slow_disk):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(1, {"weights": torch.ones(3)})
    checkpoints.abandon()
    slow_disk.set()
    with pytest.raises(ThinkRLError, match="not finished"):
        checkpoints.wait()
    assert names(tmp_path) == []


@pytest.mark.parametrize(("metric", "sign"), [("reward", 1), ("loss", -1)])
def test_the_newest_and_the_best_are_kept(tmp_path, metric, sign):
    checkpoints = Checkpoints(tmp_path, keep=2)
    scores = [0.1, 0.7, float("nan"), 0.7, 0.2, 0.3]

    records = [save(checkpoints, n, **{metric: sign * s}) for n, s in enumerate(scores, start=1)]

    assert records == [True, True, False, False, False, False]
    assert names(tmp_path) == ["best.json", "step-000002", "step-000005", "step-000006"]
    assert json.loads((tmp_path / "best.json").read_text()) == {
        "checkpoint": "step-000002",
        "step": 2,
        "metric": f"eval/{metric}",
        "value": sign * 0.7,
    }
    assert save(checkpoints, 7, **{metric: sign * 0.8})
    assert names(tmp_path) == ["best.json", "step-000006", "step-000007"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    # In each JSON file, a digit stays a digit.
    place = max(content.rfind(digit) for digit in b"1234567") if path.suffix == ".json" else -9
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, os.remove, lambda path: os.truncate(path, 20), lambda path: path.write_text("[]")],
    ids=["flipped", "removed", "cut", "replaced"],
)
@pytest.mark.parametrize("file", ["state.*", "tensors-*", "*.index.json", "checksums.*"])
def test_any_damage_falls_back_to_the_checkpoint_before(tmp_path, caplog, file, damage):
    checkpoints = Checkpoints(tmp_path, keep=2)
    save(checkpoints, 1)
    save(checkpoints, 2)

    damage(*tmp_path.glob(f"step-000002/{file}"))

    assert checkpoints.load_latest()["weights"].tolist() == [1.0] * 100
    assert "step-000002 is damaged" in caplog.text
    damage(*tmp_path.glob(f"step-000001/{file}"))
    with pytest.raises(InputError, match=r"No checkpoint in .* can be read"):
        checkpoints.load_latest()


def test_a_resume_clears_up_after_a_crash_but_deletes_no_damaged_checkpoint(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=3)
    save(checkpoints, 2)
    save(checkpoints, 3, reward=1.0)
    flip_a_bit(tmp_path / "step-000003/state.json")
    (tmp_path / "step-000002").rename(tmp_path / ".step-000002.replaced")
    (tmp_path / ".step-000004.partial").mkdir()

    resumed = Checkpoints(tmp_path, keep=3)
    assert resumed.load_latest()["step"] == 2
    resumed.go_on_from(2, Best(1, "eval/reward", 0.5))

    assert names(tmp_path) == ["damaged-step-000003", "step-000002"]
    assert resumed.best is None
