import pytest
import torch
from safetensors.torch import save_file

from thinkrl.utils.files import atomic_folder


def fill(path, text, error=None):
    with atomic_folder(path) as folder:
        (folder / "file").write_text(text)
        if error:
            raise error


def test_a_failed_write_leaves_the_old_folder_whole(tmp_path):
    fill(tmp_path / "model", "old")
    with pytest.raises(OSError, match="disk full"):
        fill(tmp_path / "model", "half", OSError("disk full"))
    assert (tmp_path / "model/file").read_text() == "old"

    fill(tmp_path / "model", "new")
    assert (tmp_path / "model/file").read_text() == "new"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_whoever_can_read_the_other_files_can_read_the_weights(tmp_path):
    with atomic_folder(tmp_path / "model") as folder:
        (folder / "config.json").write_text("{}")
        save_file({"weight": torch.ones(1)}, folder / "model.safetensors")

    config, weights = sorted((tmp_path / "model").iterdir())
    assert weights.stat().st_mode == config.stat().st_mode
