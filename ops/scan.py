"""Translates running sums, products and extremes."""

import numpy as np

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, fused
from paddle_bridge.ir.fused.scan import absorbing_product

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
    """Multiplies the product of the earlier factors by what the later ones contribute.

    Nothing is divided, so a factor may be zero. The second part can be far out of float32's range.
    """
    require(x.dtype.is_float, f"it differentiates {x.dtype}")
    if not x.rank:
        return out_grad
    axis, onward = x.axis(dim), -1 if reverse else 1
    factors, earlier, dy = (
        ir.with_shape(value, x.shape).astype(DType.float64) for value in (x, out, out_grad)
    )
    if exclusive:
        dy = ir.shifted(dy, axis, -onward)
    else:
        earlier = ir.shifted(earlier, axis, onward, 1)
    factors = ir.shifted(factors, axis, -onward)
    later = fused.linear_recurrence(dy, factors, axis=axis, reverse=not reverse)
    return absorbing_product(earlier, later).astype(x.dtype)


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


def _ratio(a: Value, b: Value) -> Value:
    """Returns `exp(a) / exp(b)`, which is 1 for equal infinities too."""
    return ir.where(ir.equal(a, b), 1, ir.exp(a - b))


@translates("logcumsumexp")
def logcumsumexp(x: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Value:
    """Keeps each sum relative to the largest term so far. As in Paddle, no result is `-inf`."""
    require(not (exclusive or reverse), "it is exclusive or reversed")
    x = x.reshape([x.size]) if flatten else x
    if x.size == 1:
        return x
    axis = x.axis(axis)
    peak = fused.running_extreme(x, axis=axis, largest=True).out
    rescaling = _ratio(ir.shifted(peak, axis, 1, x.dtype.lowest), peak)
    sums = fused.linear_recurrence(_ratio(x, peak), rescaling, axis=axis, reverse=False)
    return ir.maximum(ir.log(sums) + peak, float(np.finfo(x.dtype.numpy).min))


@translates("logcumsumexp_grad")
def logcumsumexp_grad(
    x: Value,
    out: Value,
    out_grad: Value,
    *,
    axis: int,
    flatten: bool,
    exclusive: bool,
    reverse: bool,
) -> Value:
    require(not (exclusive or reverse), "it is exclusive or reversed")
    if x.size == 1:
        return out_grad.reshape(x.shape)
    axis, dy = out.axis(axis), ir.with_shape(out_grad, out.shape)
    rescaling = _ratio(out, ir.shifted(out, axis, -1, x.dtype.highest))
    later = fused.linear_recurrence(dy, rescaling, axis=axis, reverse=True)
    return (later * ir.exp(x.reshape(out.shape) - out)).reshape(x.shape)
