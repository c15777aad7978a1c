"""Installs the hooks once Paddle and the bridge are both imported, in either order."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from _paddle_bridge_switch import SWITCH
from paddle_bridge import flags
from paddle_bridge.runtime import installation  # noqa: F401  (it notes when it is imported)
from paddle_bridge.runtime.threads import note_users_variable


def hook_around(import_paddle: Callable[[], None]) -> None:
    """Runs Paddle's `__init__` and hooks it. The switch calls this if the bridge is wanted."""
    from paddle_bridge import native

    flags.current()  # a bad flag is reported before the slow import, which can then be repeated
    native.bind_openmp_early()
    import_paddle()
    _install_hooks(SWITCH.threads)


def when_paddle_is_imported() -> None:
    """Installs the hooks as soon as Paddle has been imported, which may be now."""
    if SWITCH.is_hooking:
        return
    if "paddle" not in sys.modules:
        sys.meta_path.insert(0, SWITCH)  # Python may not have read paddle_bridge.pth
        return
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads == "1":  # which may be Paddle's doing
        at_start = Path("/proc/self/environ").read_bytes().split(b"\0")  # for `python -S`
        threads = SWITCH.threads or ("1" if b"OMP_NUM_THREADS=1" in at_start else None)
    _install_hooks(threads)


def _install_hooks(users_threads: str | None) -> None:
    from .install import install

    note_users_variable(users_threads)
    install()
