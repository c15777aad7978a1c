"""The hook on dropout in dygraph code that is not captured."""

from typing import Any

import paddle
from paddle import _C_ops

from ... import flags


def install() -> None:
    stock = _C_ops.dropout

    def dropout(*args: Any, **kwargs: Any) -> Any:
        settings = flags.current()
        if settings.enabled and settings.eager and paddle.in_dynamic_mode():
            match args:
                case (x, None, int() | float() as p, False, mode, _, False) if 0 <= p <= 1:
                    from ..dygraph.dropout import try_dropout  # loads the compiler

                    if (out := try_dropout(x, p, mode)) is not None:
                        return out
        return stock(*args, **kwargs)

    _C_ops.dropout = dropout
