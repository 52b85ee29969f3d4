import pytest

from tests.test_rewards.test_judging.stand_in import StandIn


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinkrl.integration.http.client._BACKOFF.multiplier", 0.001)
    stand_in = StandIn()
    yield stand_in
    stand_in.shutdown()
    stand_in.server_close()
