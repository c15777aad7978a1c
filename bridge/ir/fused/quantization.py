"""Defines Paddle's symmetric quantisation, and the layers that multiply quantised values.

A scale is the magnitude that maps to `highest`, which is 127 for 8 bits. It is a scalar, or a
vector along `axis`. The arithmetic is in Paddle's order, because that decides how ties round.
"""

from paddle_bridge.ir import elementwise, sources, views
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value
from paddle_bridge.ir.windows import WindowGeometry

from .inference import conv_layer, linear_layer

TINY_SCALE = 1e-30  # up to this, Paddle adds a little before it divides
_BELOW_HALF = 0.5 - 2**-25  # adding 0.5 itself would carry the float32 before 0.5 up to 1


@fused_op
def quantize(
    x: Value, scale: Value, *, axis: int | None, highest: int, ties_to_even: bool
) -> Value:
    """Returns whole numbers as float32. They reach `-highest - 1` only if ties go to even."""
    factor = highest * (1 / elementwise.where(scale <= TINY_SCALE, scale + 1e-6, scale))
    factor, scale = _spread(factor, axis, x), _spread(scale, axis, x)
    if ties_to_even:
        return elementwise.clip(elementwise.round_even(factor * x), -highest - 1, highest)
    scaled = factor * elementwise.clip(x, -scale, scale)
    size = elementwise.floor(elementwise.absolute(scaled) + _BELOW_HALF)
    return elementwise.where(scaled < 0, -size, size)


@fused_op
def dequantize(
    x: Value, scale: Value, second_scale: Value | None, *, axis: int | None, highest: float
) -> Value:
    """Undoes `quantize`. After a product, the scalar `second_scale` is the other operand's."""
    scaled = x.astype(scale.dtype) * _spread(scale, axis, x)
    return (scaled if second_scale is None else scaled * second_scale) / highest


@fused_op
def quantized_layer(
    x: Value,
    weight: Value,
    factors: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    scale: float,
    highest: int,
    ties_to_even: bool,
    geometry: WindowGeometry | None,
    activation: str = "",
    gain: float = 1.0,
    shift: float | None = None,
) -> Value:
    """Quantises `x` and applies a layer to it, which is linear if it has no geometry.

    The layer's weights are `weight`, normally whole numbers, times a factor for each output.
    """
    scalar = sources.full((), scale, x.dtype)
    whole = quantize(x, scalar, axis=None, highest=highest, ties_to_even=ties_to_even)
    weight = weight.astype(x.dtype) * views.along(factors, 0 if geometry else 1, weight.rank)
    operands = whole, weight, bias, residual
    if geometry is None:
        return linear_layer(*operands, activation=activation, gain=gain, shift=shift)
    return conv_layer(
        *operands, geometry=geometry, groups=1, activation=activation, gain=gain, shift=shift
    )


def _spread(scale: Value, axis: int | None, x: Value) -> Value:
    return scale if axis is None else views.along(scale, axis, x.rank)
