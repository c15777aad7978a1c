"""The hook on calling a `paddle.nn.Layer`, which `paddle.Model.fit` goes through as well."""

import functools
import importlib
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

import paddle
from paddle.base import core

from ... import flags
from ..dygraph import tape


@functools.cache
def _capture() -> ModuleType:
    """Loads the compiler, which takes a moment. SOT must not try to translate that."""
    callback = core.set_eval_frame(None)
    try:
        return importlib.import_module("..dygraph.layers", __package__)
    finally:
        core.set_eval_frame(callback)


class _Call:
    """`Layer.__call__`. To whoever asks the class, as SOT does, it is still Paddle's function.

    A call that is not captured goes straight to that, and has no frame of ours in its traceback.
    """

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._histories: dict[int, Any] = {}  # by the layer's id: a copy must not carry one

    def __get__(self, layer: Any, kind: type | None = None) -> Any:
        if layer is None:
            return self._stock
        if (history := self._histories.get(id(layer))) and history.pause:
            history.pause -= 1
        elif (settings := flags.current()).enabled and settings.eager:
            return _capture().callable_for(layer, MethodType(self._stock, layer), self._histories)
        return MethodType(self._stock, layer)


def install() -> None:
    tape.install()
    core.eval_frame_skip_file_prefix((str(Path(flags.__file__).parent),))
    paddle.nn.Layer.__call__ = _Call(paddle.nn.Layer.__call__)
