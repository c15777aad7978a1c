"""The probe watches a script for `paddle-bridge bench`, from inside each of its processes.

Python imports it at start-up, so the script runs just as `python script.py` would. It never imports
the bridge, whose hooks would then be in the run that stands for stock Paddle. So it cannot take
Paddle's private names from `internals.py` either.
"""

import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from . import seeds, training
from .imports import go_first, when_imported
from .log import Log

VARIABLE = "PADDLE_BRIDGE_BENCH"  # holds the keyword arguments of `_start`, as JSON
SWITCH = "FLAGS_use_bridge"
_BRIDGES_FLAGS = (SWITCH, "FLAGS_use_ngraph", "FLAGS_bridge_")


def _start(folder: str, steps: int | None, seconds: float | None, is_stock: bool) -> None:
    rank = int(os.environ.get("PADDLE_TRAINER_ID") or 0)
    log = Log(Path(folder), steps, seconds)
    seeds.fix(rank)
    when_imported(
        "paddle",
        before=lambda: _set_switch("0" if is_stock else "1", log),
        after=lambda paddle: training.watch(paddle, log) if rank == 0 else None,
    )
    when_imported("paddle_bridge", lambda _: go_first())  # it adds a finder for Paddle too
    if is_stock:
        when_imported("paddle", lambda paddle: _accept_flags(paddle, log))
        when_imported("paddle_bridge.flags", lambda flags: _hold_off(flags, log))


def _set_switch(value: str, log: Log) -> None:
    """Overrules a script that sets the variable, so that the bridge is not even loaded."""
    if os.environ.get(SWITCH) != value:
        log.write(overruled=True)
        os.environ[SWITCH] = value


def _accept_flags(paddle: Any, log: Log) -> None:
    """Makes `paddle.set_flags` ignore the bridge's flags, which stock Paddle would refuse."""
    stock = paddle.set_flags

    @functools.wraps(stock)
    def set_flags(flags: dict[str, Any]) -> None:
        if SWITCH in flags:
            log.write(overruled=True)
        stock({name: flags[name] for name in flags if not name.startswith(_BRIDGES_FLAGS)})

    paddle.set_flags = set_flags


def _hold_off(flags: ModuleType, log: Log) -> None:
    """Keeps the bridge off in a script that imports it, and then switches it on."""

    def ignore(_settings: object, is_on: bool) -> None:
        if is_on:
            log.write(overruled=True)

    flags.Settings.enabled = property(lambda _settings: False, ignore)


def _run_the_shadowed_module() -> None:
    """Runs the `sitecustomize` that Python would have imported instead of this one, if any."""
    own = str(Path(__file__).parents[1])
    sys.path[:] = [folder for folder in sys.path if folder != own]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if VARIABLE in os.environ:
        _start(**json.loads(os.environ[VARIABLE]))
    _run_the_shadowed_module()
