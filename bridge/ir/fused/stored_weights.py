"""Defines the matrices of Paddle's `weight_quantize`, and a layer that takes weights as stored."""

from paddle_bridge.ir import dims, sources, views
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.elementwise import shift_right, widened
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

from .inference import linear_layer
from .linear import matmul

BAND = 64  # the terms that an interleaved column keeps together


@fused_op
def dequantised(
    weight: Value, scales: Value, *, bits: int, group_size: int, is_interleaved: bool
) -> Value:
    """Returns the float32 matrix that `weight_quantize` was given, up to its rounding.

    The codes are in the order that a GPU reads, which `csrc/core/weight_only.h` also describes.
    """
    terms, columns = weight.shape[1], weight.shape[0] * (8 // bits)
    codes = weight.astype(DType.int32)
    if bits == 4:
        halves = sources.iota((*codes.shape, 2), 2).astype(DType.int32)
        codes = shift_right(views.unsqueeze(codes, 2), halves * 4)
    codes = (codes & (2**bits - 1)) - 2 ** (bits - 1)
    half = 16 // bits  # the codes in half a word
    if is_interleaved:
        tiles = codes.reshape((columns // half, terms // BAND, half, BAND // (8 * half), 8, half))
        codes = tiles.transpose((1, 3, 5, 4, 0, 2))
    else:
        codes = codes.reshape((terms, columns // (2 * half), 2, half)).transpose((0, 1, 3, 2))
    term, column = dims.indices(shape := (terms, columns))
    place = (term // group_size, column) if group_size > 0 else (column,)
    matrix: Value = codes.reshape(shape).astype(DType.float32)
    return matrix * views.reindex(scales, shape, place)


@fused_op
def weight_only_matmul(
    x: Value, weight: Value, scales: Value, *, bits: int, group_size: int, is_interleaved: bool
) -> Value:
    """Multiplies a matrix by the one that these codes stand for."""
    layout = {"bits": bits, "group_size": group_size, "is_interleaved": is_interleaved}
    return matmul(x, dequantised.node(weight, scales, **layout).out)


@fused_op
def stored_layer(
    x: Value,
    weight: Value,
    bias: Value | None,
    residual: Value | None,
    scales: Value | None,
    *,
    activation: str = "",
    gain: float = 1.0,
    shift: float | None = None,
    bits: int = 8,
    group_size: int = -1,
    is_interleaved: bool = False,
) -> Value:
    """Computes `linear_layer` with a weight that may be of a half type, or codes with `scales`."""
    if scales:
        weight = dequantised(
            weight, scales, bits=bits, group_size=group_size, is_interleaved=is_interleaved
        )
    steps = {"activation": activation, "gain": gain, "shift": shift}
    return linear_layer.node(x, widened(weight), bias, residual, **steps).out
