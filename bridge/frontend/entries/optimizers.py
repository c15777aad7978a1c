"""The hook on the dygraph optimizers, below both `step` and `minimize`."""

import functools
from typing import Any

import paddle
from paddle.base.dygraph.base import in_to_static_mode
from paddle.optimizer import optimizer as stock

from ... import flags


def install() -> None:
    stock_apply = stock.Optimizer._apply_optimize

    @functools.wraps(stock_apply)
    def apply(self: Any, loss: Any, startup_program: Any, params_grads: Any, **options: Any) -> Any:
        settings = flags.current()
        if settings.enabled and settings.eager and _is_ordinary_step():
            from ..dygraph.optimizers import try_step  # loads the compiler, which takes a moment

            if try_step(self, params_grads):
                return []
        return stock_apply(self, loss, startup_program, params_grads, **options)

    stock.Optimizer._apply_optimize = apply


def _is_ordinary_step() -> bool:
    eager = paddle.in_dynamic_mode() and not in_to_static_mode()
    return bool(eager and not stock.g_shard_bypass_dygraph_optimizer)
