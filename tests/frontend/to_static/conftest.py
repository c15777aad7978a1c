import pytest

from paddle_bridge.frontend.to_static import runners


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    runners._report_once.cache_clear()
