"""Keeps Paddle's log as it is without the bridge, though the bridge runs programs in other ways."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import paddle

from .internals import core, libpaddle, pir, pir_executor
from .process_state import BUILDING, IN_ORDER, holding_flags

_WARNING = 1


@contextlib.contextmanager
def restoring_level() -> Iterator[ctypes.c_int]:
    """Yields the least severity that is logged, and undoes any change to it afterwards."""
    level = ctypes.c_int.in_dll(ctypes.CDLL(libpaddle.file), "_ZN3fLI17FLAGS_minloglevelE")
    with BUILDING:
        before = level.value
        try:
            yield level
        finally:
            level.value = before


@functools.cache
def spend_notices(*, is_fed: bool) -> None:
    """Uses up, unseen, the notices that the interpreter gives of a program that runs in order."""
    with restoring_level() as level, holding_flags(IN_ORDER):
        level.value = max(level.value, _WARNING)
        _run_nothing(is_fed)


def _run_nothing(is_fed: bool) -> None:
    place, scope = core.Place(), core.Scope()
    place.set_place(paddle.CPUPlace())
    jobs = [pir_executor.Job("default") for _ in range(1 if is_fed else 2)]  # only one job is fed
    plan = pir_executor.Plan(jobs, {"default": pir.Program()})
    pir_executor.StandaloneExecutor(place, plan, scope).run([], False)
