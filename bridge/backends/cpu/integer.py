"""Requests the `integer` kernel, which quantises a layer's input and sums whole numbers exactly.

Its code is in `csrc/cpu/integer*.cc`. It needs no preparation for a new input size.
"""

from paddle_bridge.ir import DType, Node, WindowGeometry, dims
from paddle_bridge.ir.fused.quantization import quantized_layer
from paddle_bridge.ir.weights import is_constant
from paddle_bridge.lowering.library import Library, Operand, Request, channels_last, dense

INTEGER = Library()

MAX_TERMS = 2**17 - 1  # with more, a sum of 8-bit products could overflow 32 bits
_POINTWISE = WindowGeometry((1, 1), (1, 1), (0, 0), (0, 0))


@INTEGER.supports(quantized_layer)
def layer(node: Node) -> Request | None:
    x, weight, factors, bias, residual = node.inputs
    assert x and weight and factors
    geometry = node.attrs["geometry"] or _POINTWISE
    if not (
        is_constant(weight)
        and weight.dtype in (DType.int8, DType.float32)
        and weight.rank in (2, 4)
        and node.attrs["highest"] <= DType.int8.highest
        and dims.estimate(weight.size) <= MAX_TERMS * dims.estimate(factors.size)
        and all(isinstance(n, int) and n >= 0 for n in (*geometry.pad_before, *geometry.pad_after))
    ):
        return None
    inputs = {
        "x": dense(x, channels_last),
        "weight": Operand(weight),
        "factors": dense(factors),
        "bias": bias and dense(bias),
        "residual": residual and dense(residual, channels_last),
    }
    settings = {name: a for name, a in node.attrs.items() if name != "geometry" and a is not None}
    settings["ties_to_even"] = int(settings["ties_to_even"])
    outputs = {"out": dense(node.out, channels_last)}
    return Request("integer", inputs, outputs, geometry._asdict(), settings)
