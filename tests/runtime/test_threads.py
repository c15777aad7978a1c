import os

import pytest

from paddle_bridge.runtime import threads


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 3)])
def test_a_container_quota_limits_the_threads(quota, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cpu.max").write_text(quota + "\n")
    assert threads.allowed_cores(tmp_path) == cores


def test_never_more_threads_than_cores(monkeypatch):
    monkeypatch.setattr(threads, "allowed_cores", lambda: 4)
    assert [threads.thread_count(n) for n in (None, 2, 10)] == [4, 2, 4]
