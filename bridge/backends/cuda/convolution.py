"""Requests cuDNN's kernels for convolution and its gradients."""

from paddle_bridge.ir import DType, Node, fused
from paddle_bridge.ir.fused_op import FusedOp
from paddle_bridge.lowering.library import Request

from .support import Format, is_image_of_float32, supports

_KNOWN_INPUTS = {"x", "dy", "weight", "bias"}


def _has_engine_in_bfloat16(node: Node) -> bool:
    """Says whether cuDNN has an engine that gives this float32 result from bfloat16 operands."""
    if node.op is fused.conv_input_grad and max(node.attrs["geometry"].strides) > 1:
        return False
    channels = (value.shape[1] for value in (*node.operands[:2], node.out))
    return node.attrs["groups"] == 1 and node.out.rank <= 4 and all(n % 8 == 0 for n in channels)


@supports(fused.conv, fused.conv_input_grad, fused.conv_weight_grad)
def convolution(node: Node, layout: Format) -> Request | None:
    assert isinstance(node.op, FusedOp)
    activation = node.attrs.get("activation", "")
    named = zip(node.op.input_names, node.inputs, strict=True)
    inputs = {name: layout.operand(value) for name, value in named if value}
    if (
        not is_image_of_float32(node)
        or activation not in ("", "relu")
        or inputs.keys() - _KNOWN_INPUTS
    ):
        return None
    if node.operands[0].dtype is DType.bfloat16 and not _has_engine_in_bfloat16(node):
        return None
    return Request(
        f"cudnn.{node.op.name}",
        inputs,
        {"out": layout.operand(node.out)},
        node.attrs["geometry"]._asdict(),
        {**layout.settings, "activation": activation},
    )
