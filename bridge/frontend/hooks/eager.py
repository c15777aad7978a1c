"""Hooks the places where dygraph traces end, and where memory escapes the recorder's barrier."""

import functools
from collections.abc import Callable
from typing import Any

import paddle

from paddle_bridge import flags
from paddle_bridge.diagnostics import ledger
from paddle_bridge.frontend.eager import host
from paddle_bridge.frontend.interop import internals
from paddle_bridge.frontend.interop.step_ends import end_step

Method = Callable[..., Any]


def install() -> None:
    for members, wrapper in _WRAPPERS.items():
        for name in members.names:
            members.wrap(name, wrapper)
    _hook_optimizer(paddle.optimizer.Optimizer)
    paddle.optimizer.Optimizer.__init_subclass__ = classmethod(_hook_optimizer)
    flags.observe(host.follow)


def _reading(stock: Method) -> Method:
    """Wraps a method that reads a tensor's data, so that its pending trace runs first.

    The memory barrier would flush it too, but can neither compile nor raise.
    """

    def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if host.recorder:
            result = host.recorder.read(stock, tensor, tensor, *args, **kwargs)
        else:
            result = stock(tensor, *args, **kwargs)
        if ledger.is_on:
            end_step("read")
        return result

    return read


def _indexing(stock: Method) -> Method:
    """Wraps `x[index]`, which asks for the address of `x` though it needs none of the bytes."""

    def index(tensor: Any, item: Any) -> Any:
        return host.recorder.index(stock, tensor, item) if host.recorder else stock(tensor, item)

    return index


def _lending(stock: Method) -> Method:
    """Wraps a method that shares a tensor's memory, which counts as exposed while it is shared."""

    def lend(dense: Any, *args: Any, **kwargs: Any) -> Any:
        if not host.recorder:
            return stock(dense, *args, **kwargs)
        host.recorder.lend(dense, lent := internals.eager_core.DenseTensor())
        return stock(lent, *args, **kwargs)

    return lend


def _exposing(dense_of: Callable[[Any], Any]) -> Callable[[Method], Method]:
    """Wraps a method that gives out a raw address, which exposes the memory for good.

    This applies even while the recorder is off, as the address may be used after it is switched on.
    """

    def wrapper(stock: Method) -> Method:
        def expose(tensor: Any) -> Any:
            if isinstance(dense := dense_of(tensor), internals.eager_core.DenseTensor):
                host.extension().expose(dense)
            return stock(tensor)

        return expose

    return wrapper


def _ending_trace(stock: Method) -> Method:
    """Wraps an optimizer's step so that it ends the trace.

    Each training step then starts a new trace, which recurs whatever the script reads.
    """

    def step(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if host.recorder:
            host.recorder.flush("an optimizer's step ends")
        if ledger.is_on and paddle.in_dynamic_mode():
            # One optimizer's step may call another's, so each has its own laps.
            end_step("optimizer", getattr(stock, "__qualname__", ""))
        return result

    return step


def _hook_optimizer(kind: Any, /, **_: Any) -> None:
    for name in {"step", "minimize"}.intersection(vars(kind)):
        stock = getattr(kind, name)
        setattr(kind, name, functools.wraps(stock)(_ending_trace(stock)))
    for subclass in kind.__subclasses__():
        _hook_optimizer(subclass)


_WRAPPERS: dict[internals.Members, Callable[[Method], Method]] = {
    internals.tensor_reads: _reading,
    internals.tensor_indexing: _indexing,
    internals.dense_loans: _lending,
    internals.dense_address: _exposing(lambda dense: dense),
    internals.tensor_address: _exposing(lambda x: x.is_dense() and x.get_tensor()),
    internals.map_fetcher: host.suspended(),
    internals.iterable_fetcher: host.suspended(),
}
NEEDS = (
    *_WRAPPERS,
    internals.eager_core,
    internals.framework,
    internals.parameter_maker,
    internals.sot,
)
LOSS = "dygraph stays with Paddle"
