import huggingface_hub
import pytest

import thinkrl
from tests.test_training.test_exporting.mock_hub import TOKEN, MockHub
from thinkrl import InputError, ThinkRLError


@pytest.fixture
def hub(monkeypatch):
    with MockHub() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


def test_a_push_is_private_and_holds_the_export(hub, model_dir, cli, tmp_path):
    status, output, errors = cli("export", model_dir, "--out", "out", "--push", "mine")
    assert status == 0, errors
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert hub.repos == {"someone/mine": {"private": True, "files": files}}
    assert f"{hub.url}/someone/mine" in output
    assert TOKEN not in output + errors


def test_a_public_repository_needs_consent_and_loses_its_old_shards(hub, model_dir, tmp_path):
    old = {"model-00001-of-00002.safetensors": b"", "adapter_config.json": b"", "LICENSE": b""}
    hub.repos["team/open"] = {"private": False, "files": old}
    with pytest.raises(InputError, match="is public"):
        thinkrl.export(model_dir, tmp_path / "out", push="team/open")
    assert not (tmp_path / "out").exists()
    thinkrl.export(model_dir, tmp_path / "out", push="team/open", public=True)
    assert old.keys() == {"LICENSE", *(path.name for path in (tmp_path / "out").iterdir())}


def test_a_failed_push_keeps_the_export(hub, model_dir, tmp_path, monkeypatch):
    hub.is_full = True
    with pytest.raises(ThinkRLError, match=r"storage limit.*hf upload mine \S+ --private"):
        thinkrl.export(model_dir, tmp_path / "out", push="mine")
    assert (tmp_path / "out/model.safetensors").is_file()
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(ThinkRLError, match="Nothing was exported"):
        thinkrl.export(model_dir, tmp_path / "other", push="mine")
