import os

import pytest

# Test processes share the cores, so idle OpenMP threads must not spin.
os.environ.setdefault("KMP_BLOCKTIME", "0")
os.environ.setdefault("GLOG_minloglevel", "2")
pytest.register_assert_rewrite("support")

from paddle_bridge import flags  # noqa: E402


@pytest.fixture(autouse=True)
def default_settings():
    flags.use(flags.Settings())
    yield
    flags.use(flags.Settings())
