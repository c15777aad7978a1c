"""Hooks `paddle.set_flags` and `paddle.get_flags`, so that they accept the bridge's own flags."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from paddle_bridge import flags
from paddle_bridge.frontend.interop import internals

NEEDS = (internals.flag_table,)
LOSS = "paddle.set_flags does not know the bridge's flags"


def install() -> None:
    stock_set, stock_get = paddle.set_flags, paddle.get_flags
    values, checked = internals.flag_table.global_flags(), set[str]()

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

    for name in internals.FLAG_FUNCTION_MODULES:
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
