"""Requests the CPU's own kernels for depthwise convolution (`csrc/cpu/depthwise*.cc`)."""

from paddle_bridge.ir import Node, Value, fused
from paddle_bridge.ir.fused.inference import conv_layer
from paddle_bridge.ir.weights import is_constant
from paddle_bridge.lowering.library import Library, Operand, Request, channels_last, dense

from .onednn.support import is_float32
from .operands import pixels, with_epilogue

DEPTHWISE = Library()
MIN_CHANNELS = 16  # one vector


def _is_depthwise(node: Node, x: Value, y: Value) -> bool:
    groups: int = node.attrs["groups"]
    one_for_one = x.rank == 4 and x.shape[1] == y.shape[1] == groups
    return one_for_one and groups >= MIN_CHANNELS and is_float32(node)


@DEPTHWISE.supports(conv_layer)
def layer(node: Node) -> Request | None:
    """Takes only layers of dynamic size: with fixed sizes, oneDNN prepares once and is as fast."""
    x, weight, *_ = node.operands
    if isinstance(x.size, int) or not (_is_depthwise(node, x, node.out) and is_constant(weight)):
        return None
    sizes = {**node.attrs["geometry"]._asdict(), "window": weight.shape[2:]}
    return with_epilogue("depthwise", node, pixels(x), Operand(weight), sizes)


@DEPTHWISE.supports(fused.conv_weight_grad)
def weight_grad(node: Node) -> Request | None:
    x, dy = node.operands
    if not _is_depthwise(node, x, dy):
        return None
    inputs = {"x": dense(x, channels_last), "dy": dense(dy, channels_last)}
    geometry = node.attrs["geometry"]._asdict()
    return Request("depthwise_weight_grad", inputs, {"out": dense(node.out)}, geometry)
