"""Runs unedited PaddlePaddle programs through a fusing compiler and oneDNN.

Importing this package only arranges for Paddle to be hooked when it is imported. Nothing changes
until `FLAGS_use_bridge` or `enable()` turns the bridge on.
"""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from . import flags
from .diagnostics.report import report
from .errors import BridgeError, BridgeWarning
from .frontend.hooks import startup

__all__ = ["BridgeError", "BridgeWarning", "disable", "enable", "explain", "report"]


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


def explain(model: Any, *inputs: Any, show: bool = True, **details: Any) -> dict[str, Any]:
    """Shows what the bridge makes of a model, and returns that in the form of `report()`.

    `model` is a saved model's path (with `shapes=`), a Layer (with its inputs), or a
    static Program (with `feed=` and `fetch_list=`). See docs/diagnostics.md.
    """
    from .diagnostics import terminal
    from .frontend.tools.explain import dry_run

    explanation = dry_run(model, *inputs, **details)
    if show:
        terminal.show(explanation["programs"])
    return explanation


startup.when_paddle_is_imported()
