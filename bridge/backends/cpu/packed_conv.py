"""The `layer` kernel runs convolutions and products whose weights it packs once.

Its code is in `csrc/cpu/layer.cc`. It needs no preparation for a new input size.
"""

from paddle_bridge.ir import Node, WindowGeometry, dims
from paddle_bridge.ir.fused.inference import conv_layer, linear_layer
from paddle_bridge.ir.weights import is_constant
from paddle_bridge.lowering.library import Library, Operand, Request

from .onednn.support import is_float32
from .operands import anywhere, pixels, with_epilogue

PACKED = Library()

MAX_WINDOW = 64  # the kernel keeps one bit for each position in the window
MANY_CHANNELS = 8  # with fewer, the channels need not be contiguous
MANY_TERMS = 64  # with fewer, code that oneDNN generates for fixed sizes is faster
_POINTWISE = WindowGeometry((1, 1), (1, 1), (0, 0), (0, 0))


@PACKED.supports(conv_layer, linear_layer)
def layer(node: Node) -> Request | None:
    x, weight, *_ = node.operands
    window, channels = weight.shape[2:] or (1, 1), x.shape[1]
    if (
        not (is_float32(node) and is_constant(weight) and len(window) == 2)
        or dims.estimate(dims.product(window)) > MAX_WINDOW
        or node.attrs.get("groups", 1) > 1
    ):
        return None
    few_channels = isinstance(channels, int) and channels < MANY_CHANNELS
    short_sums = dims.estimate(channels * dims.product(window)) < MANY_TERMS
    if isinstance(x.size, int) and short_sums and not few_channels:
        return None
    sizes = {**node.attrs.get("geometry", _POINTWISE)._asdict(), "window": window}
    source = anywhere(x) if few_channels else pixels(x)
    return with_epilogue("layer", node, source, Operand(weight), sizes)
