import os
import sys

import pytest

# Test processes share the cores, so idle OpenMP threads must not spin.
os.environ.setdefault("KMP_BLOCKTIME", "0")
os.environ.setdefault("GLOG_minloglevel", "2")
pytest.register_assert_rewrite("support")

from paddle_bridge import errors, flags  # noqa: E402


@pytest.fixture(autouse=True)
def default_settings():
    errors._given.clear()  # or a fault would warn, and so fail, only the first test to meet it
    flags.use(flags.Settings())
    if recording := sys.modules.get("paddle_bridge.frontend.eager.native"):
        recording._settings_ids.clear()  # no test then meets the traces of another
    yield
    flags.use(flags.Settings())


@pytest.fixture
def checking_nan_inf():
    """Gives a context in which `FLAGS_check_nan_inf` is on."""
    from paddle_bridge.frontend.process_state import holding_flags

    return lambda: holding_flags({"FLAGS_check_nan_inf": True})
