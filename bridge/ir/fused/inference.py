"""Defines the layers of a served model, each of which can run as one kernel.

Those with constant weights compute `activation(product + bias + residual) * gain + shift`.
"""

from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value
from paddle_bridge.ir.windows import WindowGeometry

from .convolution import conv
from .epilogue import ACTIVATIONS
from .linear import linear, matmul
from .softmax import softmax


@fused_op
def conv_layer(
    x: Value,
    weight: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    geometry: WindowGeometry,
    groups: int,
    activation: str = "",
    gain: float = 1.0,
    shift: float | None = None,
) -> Value:
    product = conv(x, weight, bias, geometry=geometry, groups=groups)
    return _finish(product, residual, activation, gain, shift)


@fused_op
def linear_layer(
    x: Value,
    weight: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    activation: str = "",
    gain: float = 1.0,
    shift: float | None = None,
) -> Value:
    return _finish(linear(x, weight, bias), residual, activation, gain, shift)


@fused_op
def attention(
    query: Value, keys: Value, values: Value, mask: Value | None, *, scale: float
) -> Value:
    """Computes attention on `[batch, head, row, column]` operands, where each key is a column.

    The result has the type of the values, even if that is bfloat16.
    """
    scores = matmul(query, keys) * scale
    weights = softmax(scores if mask is None else scores + mask, axis=-1)
    return matmul(weights, values).astype(values.dtype)


def _finish(
    x: Value, residual: Value | None, activation: str, gain: float, shift: float | None
) -> Value:
    x = ACTIVATIONS[activation](x if residual is None else x + residual)
    x = x if gain == 1 else x * gain
    return x if shift is None else x + shift
