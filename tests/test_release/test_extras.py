"""A missing extra gives the command that installs it, from where this copy came (PEP 610)."""

import json
import shlex
import sys

import pytest

from thinkrl import InputError
from thinkrl.utils.imports import require_extra


@pytest.fixture
def advice(tmp_path, monkeypatch):
    """Returns pip's arguments in the message, for a copy that was installed from `origin`."""

    def ask(origin):
        (info := tmp_path / "thinkrl-0.1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: thinkrl\nVersion: 0.1.0\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(InputError, match="'absent_module'") as raised:
            require_extra("absent_module", extra="vision")
        words = shlex.split(str(raised.value).partition("un: ")[2])
        assert words[:4] == [sys.executable, "-m", "pip", "install"]
        return words[4:]

    return ask


@pytest.mark.parametrize("editable", [[], ["--editable"]])
def test_from_a_folder(advice, tmp_path, editable):
    (clone := tmp_path / "my clone").mkdir()
    origin = {"url": clone.as_uri(), "dir_info": {"editable": bool(editable)}}
    assert advice(origin) == [*editable, f"{clone}[vision]"]


def test_from_a_wheel(advice, tmp_path):
    (wheel := tmp_path / "thinkrl-0.1.0-py3-none-any.whl").touch()
    assert advice({"url": wheel.as_uri(), "archive_info": {}}) == [f"{wheel}[vision]"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.org/thinkrl.git", "https://example.org/thinkrl.git"),
        ("file:///srv/thinkrl", "file://localhost/srv/thinkrl"),
    ],
)
def test_from_git_it_keeps_the_commit_and_names_a_host(advice, url, expected):
    origin = {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc123"}}
    assert advice(origin) == [f"thinkrl[vision] @ git+{expected}@abc123"]


def test_from_an_archive_on_the_web(advice):
    url = "https://example.org/thinkrl-0.1.0.tar.gz"
    assert advice({"url": url, "archive_info": {}}) == [f"thinkrl[vision] @ {url}"]


@pytest.mark.parametrize("origin", [None, {"url": "file:///deleted.whl", "archive_info": {}}])
def test_without_a_source_it_never_gives_the_bare_name(advice, origin):
    assert advice(origin) == [".[vision]"]
