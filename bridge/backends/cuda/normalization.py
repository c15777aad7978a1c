"""Requests cuDNN's batch norm where the program asks for it. Otherwise loops do it, and fuse."""

from paddle_bridge.ir import Node, dims, fused
from paddle_bridge.ir.fused_op import FusedOp
from paddle_bridge.lowering.library import Request

from .support import Format, is_image_of_float32, supports

CHANNELS_IN_VECTOR = 4


@supports(fused.batch_norm, fused.batch_norm_grad)
def batch_norm(node: Node, layout: Format) -> Request | None:
    assert isinstance(node.op, FusedOp)
    x = node.operands[0]
    wanted = "cudnn" in node.attrs["libraries"] and not node.attrs.get("frozen")
    if not wanted or None in node.inputs or not is_image_of_float32(node):
        return None
    if x.shape[1] % CHANNELS_IN_VECTOR != 0 or dims.product((x.shape[0], *x.shape[2:])) == 1:
        return None
    layout = layout._replace(channels_last=True)  # cuDNN has no engine for other layouts
    return Request(
        f"cudnn.{node.op.name}",
        dict(zip(node.op.input_names, map(layout.operand, node.operands), strict=True)),
        {name: layout.operand(value) for name, value in node.outputs.items()},
        settings={**layout.settings, "epsilon": float(node.attrs.get("epsilon", 0))},
    )
