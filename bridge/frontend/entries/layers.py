"""The hook on calling a `paddle.nn.Layer`, which `paddle.Model.fit` goes through as well."""

import functools
import importlib
from pathlib import Path
from types import ModuleType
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

    def __get__(self, layer: Any, kind: type | None = None) -> Any:
        eager, settings = self._stock.__get__(layer, kind), flags.current()
        if settings.enabled and settings.eager and layer is not None:
            return _capture().callable_for(layer, eager)
        return eager


def install() -> None:
    tape.install()
    core.eval_frame_skip_file_prefix((str(Path(flags.__file__).parent),))
    paddle.nn.Layer.__call__ = _Call(paddle.nn.Layer.__call__)
