"""Requests oneDNN's batch norm where the program asks for it. Otherwise loops do it, and fuse.

The batch's statistics always come from a loop, as oneDNN's float32 sums blur a large mean.
"""

from paddle_bridge.ir import Node, Value, fused
from paddle_bridge.ir.fused_op import FusedOp
from paddle_bridge.lowering.library import Operand, Request, channels_last, dense

from .support import ONEDNN, is_float32


def _operand(value: Value) -> Operand:
    return dense(value) if value.rank == 1 else Operand(value, channels_last)


@ONEDNN.supports(fused.normalize_by_statistics, fused.batch_norm_grad)
def batch_norm(node: Node) -> Request | None:
    if "onednn" not in node.attrs["libraries"] or not is_float32(node):
        return None
    x = node.operands[0]
    if any(value.shape not in (x.shape, x.shape[1:2]) for value in node.operands):
        return None
    assert isinstance(node.op, FusedOp)
    named = zip(node.op.input_names, node.inputs, strict=True)
    inputs = {name: value and _operand(value) for name, value in named}
    outputs = {name: _operand(value) for name, value in node.outputs.items()}
    kernel = "onednn.batch_norm_grad" if node.op is fused.batch_norm_grad else "onednn.batch_norm"
    return Request(
        kernel, inputs, outputs, settings={"frozen": int(node.attrs.get("frozen", True))}
    )
