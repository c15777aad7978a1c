"""The CPU's own kernel for depthwise convolution (csrc/cpu/depthwise.cc)."""

from ..ir import DType, Node, Value, fused
from .library import Library, Operand, Request, channels_last, dense

DEPTHWISE = Library()
MIN_CHANNELS = 16  # one vector


def _image(value: Value) -> Operand:
    return Operand(value, channels_last, lambda place: place.is_dense(channels_last(value.rank)))


@DEPTHWISE.supports(fused.conv_weight_grad)
def weight_grad(node: Node) -> Request | None:
    (x, dy), groups = node.operands, node.attrs["groups"]
    depthwise = x.rank == 4 and x.shape[1] == dy.shape[1] == groups
    if not depthwise or groups < MIN_CHANNELS or x.dtype is not DType.float32:
        return None
    inputs, sliding = {"x": _image(x), "dy": _image(dy)}, node.attrs["sliding"]._asdict()
    return Request("depthwise_weight_grad", inputs, {"out": dense(node.out)}, sliding)
