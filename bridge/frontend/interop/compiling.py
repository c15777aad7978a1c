"""Provides the context in which every entry point reads, compiles and rewrites a program."""

import contextlib
import gc
from collections.abc import Iterator

from paddle_bridge.diagnostics import ledger
from paddle_bridge.errors import containing_faults
from paddle_bridge.flags import Settings
from paddle_bridge.progress import Progress

from .process_state import BUILDING

_NEVER = 2**31 - 1
_YOUNG_OBJECTS = 100_000  # about as many as loading a large plan makes


@contextlib.contextmanager
def compiling(what: str, settings: Settings) -> Iterator[None]:
    """Runs the block under the build lock, and reports its failure as a fault.

    Unless that raises, the code after the block then runs, and must leave `what` to Paddle.
    """
    problem = f"{what} could not be compiled"
    with (
        containing_faults(problem, "Paddle runs it", strict=settings.strict),
        ledger.span(ledger.Share.COMPILING, what),
        BUILDING,
        without_full_collections(),
        Progress(),
    ):
        yield


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Spares the block the garbage collector's walks over the whole heap."""
    # Compiling makes many small objects, and each full collection walks all of Paddle's too.
    # Young generations are still collected, or dead graphs would stay in memory until the end.
    # That is rare too, as each such collection brings the next full one nearer.
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # another thread's block may end first, and must have the last word
        yield
        return
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), 1, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
