import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests import tiny
from tests.test_integration.fake_vllm import FakeVLLM
from tests.test_integration.servers import KEY, RealServer
from tests.test_integration.stand_in import StandIn


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture(scope="session")
def served_dir(tmp_path_factory):
    """A tied Llama whose heads are wide enough for vLLM, and whose context spans a cache block."""
    folder = tmp_path_factory.mktemp("served")
    return tiny.save_model(
        folder, hidden_size=128, max_position_embeddings=256, initializer_range=0.08
    )


@pytest.fixture(scope="session")
def real_server(served_dir, tmp_path_factory):
    if not os.environ.get("THINKRL_TEST_VLLM"):
        pytest.skip("set THINKRL_TEST_VLLM to a vllm executable")
    with RealServer(served_dir, tmp_path_factory.mktemp("vllm") / "server.log") as server:
        yield server


@pytest.fixture
def stand_in(served_dir):
    with StandIn(served_dir, key=KEY) as server:
        yield server


@pytest.fixture(params=["stand_in", pytest.param("real_server", marks=pytest.mark.requires_vllm)])
def server(request):
    server = request.getfixturevalue(request.param)
    if request.param == "real_server":
        server.wait_until_up()
    return server


@pytest.fixture
def background():
    """Runs a function on another thread, and returns its future."""
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files, here and in child processes."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def fake_vllm(tmp_path, scratch):
    with closing(FakeVLLM(tmp_path / "bin")) as fake:
        yield fake
