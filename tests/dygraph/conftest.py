import pytest

from paddle_bridge.frontend.to_static import refusal


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    refusal.report_once.cache_clear()
