import hashlib
import resource
import signal
from pathlib import Path

import pytest

from paddle_bridge import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk_cache.write("first", b"code")
    assert disk_cache.read("first") == b"code"
    return tmp_path / "paddle-bridge"


def test_an_entry_under_another_name_is_not_used(folder):
    (folder / "first").rename(folder / "second")
    assert disk_cache.read("second") is None


def test_no_entry_of_the_first_release_is_used(folder):
    """Some hold miscompiled loops."""
    (folder / "old").write_bytes(hashlib.sha256(b"code").digest() + b"code")
    assert disk_cache.read("old") is None


def test_a_full_disk_leaves_nothing_behind(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        disk_cache.write("large", bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [entry.name for entry in folder.iterdir()] == ["first"]


def test_the_tests_have_a_cache_of_their_own():
    assert disk_cache.folder().is_relative_to(Path(__file__).parents[1] / "build")
