"""Translates running sums, products and extremes."""

import math

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, fused
from paddle_bridge.ir.fused.scan import absorbing_product

from .comparison import isfinite
from .indexing import add_along_axis
from .registry import Outputs, require, translates


@translates("cumsum")
def cumsum(x: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Value:
    if x.rank == 0 and not flatten:
        return ir.full_like(x, 0) if exclusive else x
    x = x.reshape([x.size]) if flatten else x
    return fused.cumsum(x, axis=x.axis(axis), exclusive=exclusive, reverse=reverse)


@translates("cumsum_grad")
def cumsum_grad(
    x: Value, out_grad: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Value:
    sums = cumsum(out_grad, axis=axis, flatten=flatten, exclusive=exclusive, reverse=not reverse)
    return sums.reshape(x.shape)


@translates("cumprod")
def cumprod(x: Value, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return fused.cumprod(x, axis=x.axis(dim), exclusive=exclusive, reverse=reverse) if x.rank else x


@translates("cumprod_grad")
def cumprod_grad(
    x: Value, out: Value, out_grad: Value, *, dim: int, exclusive: bool, reverse: bool
) -> Value:
    require(x.dtype.is_float, f"it differentiates {x.dtype}")
    if not x.rank:
        return out_grad
    axis, direction = x.axis(dim), -1 if reverse else 1
    out, dy = ir.with_shape(out, x.shape), ir.with_shape(out_grad, x.shape)
    if not exclusive:
        return _products_grad(x, out, dy, axis, direction)
    delayed = ir.shifted(x, axis, direction, 1)
    return ir.shifted(_products_grad(delayed, out, dy, axis, direction), axis, -direction)


def _products_grad(x: Value, out: Value, dy: Value, axis: int, direction: int) -> Value:
    """Multiplies the product of the earlier factors by what the later ones contribute.

    Nothing is divided, so a factor may be zero. If either part is zero, so is the gradient, even
    where the other overflows. That must not hide an infinite or NaN operand, which gives NaN.
    """
    earlier, factors = ir.shifted(out, axis, direction, 1), ir.shifted(x, axis, -direction)
    wide = (value.astype(DType.float64) for value in (dy, factors))
    later = fused.linear_recurrence(*wide, axis=axis, reverse=direction > 0)
    dx = absorbing_product(earlier.astype(DType.float64), later).astype(x.dtype)
    is_nonfinite = (~(isfinite(dy) & isfinite(factors))).astype(DType.int32)
    nonfinite_count = fused.cumsum(is_nonfinite, axis=axis, exclusive=False, reverse=direction > 0)
    return ir.where(((nonfinite_count > 0) | ~isfinite(earlier)) & isfinite(dx), math.nan, dx)


def _running_extreme(x: Value, axis: int, dtype: DType, largest: bool) -> Outputs:
    rows = x.reshape(x.shape or [1])
    out, positions = fused.running_extreme(rows, axis=rows.axis(axis), largest=largest)
    return {"out": out.reshape(x.shape), "indices": positions.astype(dtype).reshape(x.shape)}


@translates("cummax")
def cummax(x: Value, *, axis: int, dtype: DType) -> Outputs:
    return _running_extreme(x, axis, dtype, largest=True)


@translates("cummin")
def cummin(x: Value, *, axis: int, dtype: DType) -> Outputs:
    return _running_extreme(x, axis, dtype, largest=False)


@translates("cummax_grad", "cummin_grad")
def cummax_grad(x: Value, indices: Value, out_grad: Value, *, axis: int) -> Value:
    if not x.rank:
        return out_grad
    return add_along_axis(x.shape, indices.astype(DType.int64), out_grad, x.axis(axis))
