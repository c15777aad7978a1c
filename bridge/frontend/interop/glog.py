"""Reaches the level of Paddle's C++ log, which is not among the flags that Python can set."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from .internals import libpaddle
from .process_state import BUILDING

INFO, WARNING, ERROR = range(3)


@contextlib.contextmanager
def logging_from(severity: int) -> Iterator[None]:
    """Drops lesser messages in the block. Afterwards the level is as before, whoever changed it."""
    level = _level()
    with BUILDING:
        before = level.value
        level.value = max(before, severity)
        try:
            yield
        finally:
            level.value = before


@functools.cache
def _level() -> ctypes.c_int:
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(libpaddle.file), "_ZN3fLI17FLAGS_minloglevelE")
    except ValueError:  # a build that hides the symbol still runs, and only logs differently
        return ctypes.c_int()
