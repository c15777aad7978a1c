"""Hooks the building of a static backward pass, to correct the gradient of `x[i] = value`.

Paddle lets the gradient through to the elements that were overwritten. The program keeps no trace
of which they were, so this cannot wait until it is run.
"""

from typing import Any

from paddle_bridge import flags
from paddle_bridge.frontend.interop.internals import c_ops, ir_backward, pir, vjp

NEEDS = (c_ops, ir_backward, pir, vjp)
LOSS = "the static gradient of `x[i] = value` keeps Paddle's mistake"

_OF_CONSTANTS = ("pd_op.set_value", "pd_op.set_value_")
_IN_PLACE = ("pd_op.set_value_", "pd_op.set_value_with_tensor_", "pd_op.index_put_")


def install() -> None:
    @vjp.override
    def call_vjp(op: Any, inputs: Any, outputs: Any, output_grads: Any, stopped: Any) -> Any:
        if not flags.current().enabled or op.name() not in _OF_CONSTANTS or stopped[0][0]:
            return vjp.call_vjp(op, inputs, outputs, output_grads, stopped)
        _, [starts], [ends], [steps] = inputs
        axes = (op.attrs()[name] for name in ("axes", "decrease_axes", "none_axes"))
        cleared = c_ops.set_value(output_grads[0][0], starts, ends, steps, *axes, [1], [0])
        return [[cleared], [None], [None], [None]]

    @ir_backward.override
    def calc_gradient_helper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if flags.current().enabled:
            outputs = _follow_assignments(pir.get_current_insertion_point().block(), outputs)
        return ir_backward.calc_gradient_helper(outputs, *args, **kwargs)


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
