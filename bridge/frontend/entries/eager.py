"""The hooks around the recorder: where traces end, and where memory leaves the barrier."""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.io.dataloader import fetcher

from ... import flags
from ...errors import warn_once
from ..eager import native

Method = Callable[..., Any]


def install() -> None:
    dense, loaders = core.DenseTensor, ("_MapDatasetFetcher", "_IterableDatasetFetcher")
    hooks: list[tuple[Any, str, Callable[[Method], Method]]] = [
        *((paddle.Tensor, name, _reading) for name in ("numpy", "_getitem_from_offset")),
        *((dense, name, _lending) for name in ("__array__", "_to_dlpack", "_to_dlpack_versioned")),
        (dense, "_ptr", _exposing(lambda tensor: tensor)),
        (paddle.Tensor, "data_ptr", _exposing(lambda x: x.is_dense() and x.get_tensor())),
        *((getattr(fetcher, name, None), "fetch", native.suspended()) for name in loaders),
    ]
    if missing := [name for owner, name, _ in hooks if not hasattr(owner, name)]:
        return warn_once(f"dygraph stays with Paddle, because it lacks {', '.join(missing)}")
    for hook in hooks:
        _wrap(*hook)
    _hook_optimizer(paddle.optimizer.Optimizer)
    paddle.optimizer.Optimizer.__init_subclass__ = classmethod(_hook_optimizer)
    return flags.observe(native.follow)


def _wrap(owner: Any, name: str, wrapper: Callable[[Method], Method]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(wrapper(stock)))


def _reading(stock: Method) -> Method:
    """The barrier would flush too, but it can neither compile nor raise."""

    def read(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not native.recorder:
            return stock(tensor, *args, **kwargs)
        return native.recorder.read(stock, tensor, tensor, *args, **kwargs)

    return read


def _lending(stock: Method) -> Method:
    def lend(dense: Any, *args: Any, **kwargs: Any) -> Any:
        if not native.recorder:
            return stock(dense, *args, **kwargs)
        native.recorder.lend(dense, lent := core.DenseTensor())
        return stock(lent, *args, **kwargs)

    return lend


def _exposing(dense_of: Callable[[Any], Any]) -> Callable[[Method], Method]:
    """An address may be taken before the recorder is switched on, and used afterwards."""

    def wrapper(stock: Method) -> Method:
        def expose(tensor: Any) -> Any:
            if isinstance(dense := dense_of(tensor), core.DenseTensor):
                native.extension().expose(dense)
            return stock(tensor)

        return expose

    return wrapper


def _ending_trace(stock: Method) -> Method:
    """A step ends where the next begins, so its trace recurs whatever the script reads."""

    def step(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if native.recorder:
            native.recorder.flush("an optimizer's step ends")
        return result

    return step


def _hook_optimizer(kind: Any, /, **_: Any) -> None:
    for name in {"step", "minimize"}.intersection(vars(kind)):
        _wrap(kind, name, _ending_trace)
    for subclass in kind.__subclasses__():
        _hook_optimizer(subclass)
