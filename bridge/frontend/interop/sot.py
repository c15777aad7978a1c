"""Keeps the bridge's callbacks from SOT, Paddle's bytecode translator."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from .internals import sot

Function = TypeVar("Function", bound=Callable[..., Any])


def hidden_from_sot(callback: Function) -> Function:
    """Hides a callback. SOT would try to translate any Python that runs inside its function."""

    @functools.wraps(callback)
    def hidden(*args: Any) -> Any:
        translator = sot.set_eval_frame(None)
        try:
            return callback(*args)
        finally:
            sot.set_eval_frame(translator)

    return hidden  # type: ignore[return-value]
