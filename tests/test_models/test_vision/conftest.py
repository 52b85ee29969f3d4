from functools import cache

import pytest

pytest.importorskip("PIL")

from tests.test_models.test_vision.models import save_model
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model of a kind."""
    return cache(lambda kind: save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def source(saved):
    """Gives such a model's `ModelSource`."""

    @cache
    def open_kind(kind, tower="frozen"):
        vision = {"tower": tower}
        return ModelSource.open(ModelConfig(name=str(saved(kind)), device="cpu", vision=vision))

    return open_kind


@pytest.fixture
def no_model_loading(monkeypatch):
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("the model was loaded"))
