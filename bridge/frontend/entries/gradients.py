"""The hook on a parameter's `clear_gradient`, which optimizers and layers call."""

import functools
from typing import Any

from paddle.base.framework import EagerParamBase

from ... import flags


def install() -> None:
    stock_clear = EagerParamBase.clear_gradient

    @functools.wraps(stock_clear)
    def clear_gradient(self: Any, *args: Any, **kwargs: Any) -> None:
        zeroes = not kwargs and (not args or args[0] is True)
        gradient = self._grad_ivar() if zeroes and flags.current().enabled else None
        if gradient is None:
            stock_clear(self, *args, **kwargs)
        else:
            from .. import engine_op  # loads the compiler, which takes a moment

            engine_op.clear_gradient(gradient, functools.partial(stock_clear, self, *args))

    EagerParamBase.clear_gradient = clear_gradient
