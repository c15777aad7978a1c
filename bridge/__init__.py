"""Runs unedited PaddlePaddle programs through a fusing compiler and oneDNN.

Importing this package only arranges for Paddle to be hooked when it is imported. Nothing changes
until `FLAGS_use_bridge` or `enable()` turns the bridge on.
"""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from . import flags
from .diagnostics.report import report
from .errors import BridgeError, BridgeWarning
from .frontend import startup

__all__ = ["BridgeError", "BridgeWarning", "disable", "enable", "report"]


def enable(**options: Any) -> AbstractContextManager[Any]:
    """Turns the bridge on. As a context manager, it restores the earlier settings on exit.

    Options are the flags without their prefix: `enable(threads=2, deny=["dropout"])`.
    """
    restore = ExitStack()
    restore.callback(flags.use, flags.current())
    flags.use(flags.current().with_options(options).with_flags({"FLAGS_use_bridge": True}))
    return restore


def disable() -> None:
    """Leaves every later run to stock Paddle, including those of programs already compiled."""
    flags.use(flags.current().with_flags({"FLAGS_use_bridge": False}))


startup.when_paddle_is_imported()
