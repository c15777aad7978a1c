import pytest

from support import serving


@pytest.fixture(scope="session")
def net():
    return serving.residual_net()


@pytest.fixture(scope="session")
def files(net, tmp_path_factory):
    return serving.save(net, tmp_path_factory.mktemp("model"), [-1, 3, -1, -1])


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "paddle-bridge"


@pytest.fixture(autouse=True)
def empty_model_cache(monkeypatch, request):
    """Each test compiles its models, unless it is about the disk cache."""
    if "cache_folder" not in request.fixturenames:
        monkeypatch.setattr("paddle_bridge.runtime.model_cache._key", lambda *_: None)
