"""Starts the ledger when a report is asked for, and hooks the calls that it then has to see.

Until then nothing is patched, so a run without a report pays nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import inference

from paddle_bridge import flags
from paddle_bridge.diagnostics import laps, ledger
from paddle_bridge.errors import warn_once
from paddle_bridge.frontend.eager import host
from paddle_bridge.frontend.interop import internals
from paddle_bridge.frontend.interop.source_lines import FRAMEWORK_FOLDERS

from . import predictor

Method = Callable[..., Any]

_LOADERS = internals.thread_loader, internals.process_loader
_UNRECORDED = ["FLAGS_use_onednn", "FLAGS_check_nan_inf"]

NEEDS = _LOADERS
LOSS = "the report has no times"


def install() -> None:
    flags.observe(_follow)


def _follow(settings: flags.Settings) -> None:
    is_wanted = settings.enabled and bool(settings.report)
    if is_wanted and not ledger.native:
        _hook()
    if is_wanted and not ledger.is_on:
        laps.start()  # no lap may span a time in which the ledger was not kept
    if ledger.native:
        ledger.native.keep(is_wanted)
        ledger.is_on = is_wanted


def _hook() -> None:
    native = host.extension().ledger
    if not native.install(FRAMEWORK_FOLDERS):
        warn_once("the report cannot time the ops in this Paddle's interpreters")
    ledger.native, ledger.unrecorded_by = native, _unrecorded_by
    for loader in _LOADERS:
        loader.wrap("next", _loading)
    executor = paddle.static.Executor
    executor.run = _timed(executor.run, "Executor.run", lambda _: ("", ""))
    inference.Predictor.run = _timed(inference.Predictor.run, "Predictor.run", predictor.origin_of)


def _unrecorded_by() -> str | None:
    if not flags.current().eager:
        return "FLAGS_bridge_eager=0"
    return next((name for name, is_on in paddle.get_flags(_UNRECORDED).items() if is_on), None)


def _loading(stock: Method) -> Method:
    def load(loader: Any) -> Any:
        with ledger.span(ledger.Share.DATA):
            return stock(loader)

    return load


def _timed(stock: Method, kind: str, origin_of: Callable[[Any], tuple[str, str]]) -> Method:
    @functools.wraps(stock)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, self, *args, **kwargs)
        return laps.time_call(kind, *origin_of(self), call) if ledger.is_on else call()

    return run
