import pytest
from paddle.pir_utils import OldIrGuard


@pytest.fixture(autouse=True)
def old_ir():
    """Switches this process to the old IR, and back."""
    with OldIrGuard():
        yield
