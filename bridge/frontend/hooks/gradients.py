"""Hooks a parameter's `clear_gradient`, to free the gradient's memory where it can."""

import functools
from typing import Any

from paddle_bridge import flags
from paddle_bridge.frontend.interop.internals import parameter

NEEDS = (parameter,)
LOSS = "cleared gradients keep their memory"


def install() -> None:
    @parameter.override
    def clear_gradient(self: Any, *args: Any, **kwargs: Any) -> None:
        zeroes = not kwargs and (not args or args[0] is True)
        gradient = parameter.grad_ivar(self) if zeroes and flags.current().enabled else None
        if gradient is None:
            parameter.clear_gradient(self, *args, **kwargs)
        else:
            from paddle_bridge.frontend.interop import engine_op

            clear = functools.partial(parameter.clear_gradient, self, *args)
            engine_op.clear_gradient(gradient, clear)
