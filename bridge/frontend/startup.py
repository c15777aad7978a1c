"""Waits for `import paddle`. Every Python process with the flag runs this, so it is light."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# Tells the workers of `paddle.distributed` that the count they inherit is Paddle's, not the user's.
_COUNT_IS_PADDLES = "PADDLE_BRIDGE_OMP_NUM_THREADS_WAS_UNSET"

_threads_variable: str | None = None


def users_thread_count() -> int | None:
    """`OMP_NUM_THREADS` as it was before Paddle, whose import sets it to 1."""
    is_worker = "PADDLE_TRAINER_ID" in os.environ
    if is_worker and _COUNT_IS_PADDLES in os.environ and _threads_variable == "1":
        return None
    outermost = (_threads_variable or "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


def when_paddle_is_imported() -> None:
    global _threads_variable
    if "paddle" not in sys.modules:
        sys.meta_path.insert(0, _PaddleFinder())
        return
    _threads_variable = os.environ.get("OMP_NUM_THREADS")
    at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
    if _threads_variable == "1" and b"OMP_NUM_THREADS=1" not in at_start:
        _threads_variable = None
    _install_hooks()


def _install_hooks() -> None:
    from . import hooks

    if _threads_variable is None:
        os.environ[_COUNT_IS_PADDLES] = "1"
    hooks.install()


class _PaddleFinder:
    """Lets the usual finders find Paddle, and wraps the running of its `__init__`."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "paddle" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            global _threads_variable
            from .. import flags, native

            flags.current()  # a bad flag is reported before the slow import
            _threads_variable = os.environ.get("OMP_NUM_THREADS")
            native.bind_openmp_early()
            execute(module)
            sys.meta_path.remove(self)
            _install_hooks()

        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec
