"""Translates comparisons, logic, and choosing by a condition."""

import math

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value

from .registry import Outputs, translates


@translates("equal")
def equal(x: Value, y: Value) -> Value:
    """Compares as Paddle does, which takes floats to be equal when they are closer than 1e-8."""
    same = ir.equal(x, y)
    return same | (ir.absolute(x - y) < 1e-8) if x.dtype.is_float else same


@translates("equal_all", mistyped=["out"])
def equal_all(x: Value, y: Value) -> Value:
    """Compares tensors of one shape. Any others are left to Paddle, which finds them unequal."""
    return equal(x, ir.with_shape(y, x.shape)).min()


@translates("not_equal")
def not_equal(x: Value, y: Value) -> Value:
    return ~equal(x, y)


@translates("isclose")
def isclose(x: Value, y: Value, *, rtol: float, atol: float, equal_nan: bool) -> Value:
    """Compares as Paddle does, for which any number is close to an infinite `y`."""
    y = ir.with_shape(y, x.shape)
    gap, limit = ir.absolute(x - y), atol + rtol * ir.absolute(y).astype(DType.float64)
    close = ir.equal(x, y) | (gap <= limit.astype(x.dtype)) | (gap - limit.astype(x.dtype) <= 1e-15)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@translates("less_than")
def less_than(x: Value, y: Value) -> Value:
    return x < y


@translates("less_equal")
def less_equal(x: Value, y: Value) -> Value:
    return x <= y


@translates("greater_than")
def greater_than(x: Value, y: Value) -> Value:
    return x > y


@translates("greater_equal")
def greater_equal(x: Value, y: Value) -> Value:
    return x >= y


@translates("isnan")
def isnan(x: Value) -> Value:
    return ir.is_nan(x)


@translates("isinf")
def isinf(x: Value) -> Value:
    return ~(isfinite(x) | isnan(x))


@translates("isfinite")
def isfinite(x: Value) -> Value:
    return ir.absolute(x) < math.inf if x.dtype.is_float else ir.full(x.shape, True, DType.bool)


@translates("logical_and")
def logical_and(x: Value, y: Value) -> Value:
    return x.astype(DType.bool) & y.astype(DType.bool)


@translates("logical_or")
def logical_or(x: Value, y: Value) -> Value:
    return x.astype(DType.bool) | y.astype(DType.bool)


@translates("logical_xor")
def logical_xor(x: Value, y: Value) -> Value:
    return x.astype(DType.bool) ^ y.astype(DType.bool)


@translates("logical_not")
def logical_not(x: Value) -> Value:
    return ~x.astype(DType.bool)


@translates("bitwise_and")
def bitwise_and(x: Value, y: Value) -> Value:
    return x & y


@translates("bitwise_or")
def bitwise_or(x: Value, y: Value) -> Value:
    return x | y


@translates("bitwise_xor")
def bitwise_xor(x: Value, y: Value) -> Value:
    return x ^ y


@translates("bitwise_not")
def bitwise_not(x: Value) -> Value:
    return ~x


def _is_within_width(count: Value) -> Value:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


@translates("bitwise_left_shift")
def bitwise_left_shift(x: Value, y: Value) -> Value:
    """Shifts `x`. A count that is negative or too large shifts all of its bits out."""
    is_within = _is_within_width(y)
    return ir.where(is_within, ir.shift_left(x, ir.where(is_within, y, 0)), 0)


@translates("bitwise_right_shift")
def bitwise_right_shift(x: Value, y: Value, *, is_arithmetic: bool) -> Value:
    is_within = _is_within_width(y)
    count = ir.where(is_within, y, 8 * x.dtype.itemsize - 1)
    shifted = ir.shift_right(x, count)
    if x.dtype.is_signed and is_arithmetic:
        return shifted
    if x.dtype.is_signed:  # clear the copies of the sign bit
        shifted &= ~ir.shift_left(ir.shift_right(x.dtype.lowest, count), 1)
    return ir.where(is_within, shifted, 0)


@translates("where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ir.where(condition, x, y)


@translates("where_grad")
def where_grad(condition: Value, x: Value, y: Value, out_grad: Value) -> Outputs:
    return {
        "x_grad": ir.sum_to(ir.where(condition, out_grad, 0), x.shape),
        "y_grad": ir.sum_to(ir.where(condition, 0, out_grad), y.shape),
    }


@translates("masked_fill")
def masked_fill(x: Value, mask: Value, value: Value) -> Value:
    return ir.where(mask, value, x)


@translates("masked_fill_grad")
def masked_fill_grad(x: Value, mask: Value, value: Value, out_grad: Value) -> Outputs:
    grads = where_grad(mask, value, x, out_grad)
    return {"x_grad": grads["y_grad"], "value_grad": grads["x_grad"]}
