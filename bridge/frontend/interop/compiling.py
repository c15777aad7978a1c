"""Provides the context in which every entry point reads, compiles and rewrites a program."""

import contextlib
import gc
from collections.abc import Iterator

from paddle_bridge.errors import containing_faults
from paddle_bridge.flags import Settings

from .process_state import BUILDING

_NEVER = 2**31 - 1


@contextlib.contextmanager
def compiling(what: str, settings: Settings) -> Iterator[None]:
    """Runs the block under the build lock, and reports its failure as a fault.

    Unless that raises, the code after the block then runs, and must leave `what` to Paddle.
    """
    problem = f"{what} could not be compiled"
    with (
        containing_faults(problem, "Paddle runs it", strict=settings.strict),
        BUILDING,
        _without_full_collections(),
    ):
        yield


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    # Compiling makes many small objects, and each full collection walks all of Paddle's too.
    # Young generations are still collected, or dead graphs would stay in memory until the end.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
