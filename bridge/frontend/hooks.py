"""Patches Paddle. Every hook passes straight through while the bridge is off."""

import atexit
import functools
import importlib
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from .. import flags, native
from ..diagnostics import report
from ..errors import warn_once
from . import entries

_BINDING_FLAG_FUNCTIONS = ("paddle", "paddle.base", "paddle.base.framework", "paddle.framework")


def install() -> None:
    _hook_flags()
    atexit.register(report.deliver)
    if problem := native.incompatibility(paddle.version.full_version, paddle.version.commit):
        warn_once(f"stock Paddle runs, because {problem}")
        return
    for entry in pkgutil.iter_modules(entries.__path__):
        importlib.import_module(f"{entries.__name__}.{entry.name}").install()


def _hook_flags() -> None:
    stock_set, stock_get = paddle.set_flags, paddle.get_flags
    values, checked = paddle.base.framework._global_flags(), set[str]()

    @functools.wraps(stock_set)
    def set_flags(flags: Mapping[str, Any]) -> None:
        stock_set(_take_ours(flags) if isinstance(flags, dict) else flags)

    @functools.wraps(stock_get)
    def get_flags(flags: str | Sequence[str]) -> Any:
        # Every linear layer asks for a flag, and Paddle copies its whole table to check the name.
        if isinstance(flags, str) and flags in checked:
            return {flags: values[flags]}
        names = [flags] if isinstance(flags, str) else flags
        if not isinstance(names, list | tuple) or not (ours := _values_of_ours(names)):
            checked.update(found := stock_get(flags))
            return found
        return stock_get([name for name in names if name not in ours]) | ours

    for name in _BINDING_FLAG_FUNCTIONS:
        if module := sys.modules.get(name):
            vars(module).update(set_flags=set_flags, get_flags=get_flags)


def _take_ours(values: Mapping[str, Any]) -> dict[str, Any]:
    """Applies the bridge's flags, and returns the rest."""
    ours = {name: value for name, value in values.items() if flags.is_ours(name)}
    if ours:
        flags.use(flags.current().with_flags(ours))
    return {name: value for name, value in values.items() if name not in ours}


def _values_of_ours(names: Sequence[str]) -> dict[str, Any]:
    return {name: flags.current().flag(name) for name in names if flags.is_ours(name)}
