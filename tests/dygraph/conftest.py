import pytest

from paddle_bridge.frontend.dygraph import refusal, tape


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(tape, "higher_order", False)
    refusal.report_once.cache_clear()
