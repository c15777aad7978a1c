"""The hooks on building a static backward pass, which mend the gradient of `x[i] = value`.

Paddle lets the gradient through to the elements that were overwritten. The program keeps no trace
of which they were, so this cannot wait until it is run.
"""

import functools
from typing import Any

import paddle
from paddle import _C_ops
from paddle.autograd import ir_backward
from paddle.base import core

from ... import flags

_OF_CONSTANTS = ("pd_op.set_value", "pd_op.set_value_")
_IN_PLACE = ("pd_op.set_value_", "pd_op.set_value_with_tensor_", "pd_op.index_put_")


def install() -> None:
    stock_vjp, stock_gradients = core.call_vjp, ir_backward.calc_gradient_helper

    @functools.wraps(stock_vjp)
    def call_vjp(op: Any, inputs: Any, outputs: Any, output_grads: Any, stopped: Any) -> Any:
        if not flags.current().enabled or op.name() not in _OF_CONSTANTS or stopped[0][0]:
            return stock_vjp(op, inputs, outputs, output_grads, stopped)
        _, [starts], [ends], [steps] = inputs
        axes = (op.attrs()[name] for name in ("axes", "decrease_axes", "none_axes"))
        cleared = _C_ops.set_value(output_grads[0][0], starts, ends, steps, *axes, [1], [0])
        return [[cleared], [None], [None], [None]]

    @functools.wraps(stock_gradients)
    def calc_gradient_helper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if flags.current().enabled:
            outputs = _follow_assignments(paddle.pir.get_current_insertion_point().block(), outputs)
        return stock_gradients(outputs, *args, **kwargs)

    core.call_vjp, ir_backward.calc_gradient_helper = call_vjp, calc_gradient_helper


def _follow_assignments(block: Any, outputs: list[Any]) -> list[Any]:
    """Makes later ops read an assignment's result, which is the same memory as its operand.

    Outside `to_static`, the user's variable goes on naming the operand, so the backward pass would
    miss the assignment altogether. Returns the outputs, renamed likewise.
    """
    newest: dict[int, Any] = {}

    def current(value: Any) -> Any:
        while value.initialized() and value.hash() in newest:
            value = newest[value.hash()]
        return value

    for op in block.ops:
        for operand in op.operands() if newest else ():
            operand.set_source(current(operand.source()))
        if op.name() in _IN_PLACE and not op.operand_source(0).persistable:
            newest[op.operand_source(0).hash()] = op.result(0)
    return list(map(current, outputs))
