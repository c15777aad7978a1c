"""Translates arithmetic. It is elementwise, with broadcasting."""

import functools
import math
import operator

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value

from .registry import Number, Outputs, number, require, scalar, translates
from .unary import trunc

MAX_MULTIPLIED_EXPONENT = 8  # for floats, where each multiplication rounds


def _gradients(x: Value, dx: Value, y: Value, dy: Value, axis: int = -1) -> Outputs:
    """Returns both gradients, each summed over the axes along which its operand was broadcast."""
    require(axis in (-1, abs(x.rank - y.rank)), f"broadcasting at axis {axis} is not supported")
    return {"x_grad": _unbroadcast(dx, x, y), "y_grad": _unbroadcast(dy, y, x)}


def _unbroadcast(gradient: Value, operand: Value, other: Value) -> Value:
    shape = ir.broadcast_shapes(operand.shape, other.shape)
    return ir.sum_to(gradient.broadcast_to(shape), operand.shape)


@translates("add")
def add(x: Value, y: Value) -> Value:
    return x | y if x.dtype is DType.bool else x + y


@translates("add_grad")
def add_grad(x: Value, y: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad, y, out_grad, axis)


@translates("subtract")
def subtract(x: Value, y: Value) -> Value:
    return x - y


@translates("subtract_grad")
def subtract_grad(x: Value, y: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad, y, -out_grad, axis)


@translates("multiply")
def multiply(x: Value, y: Value) -> Value:
    return x & y if x.dtype is DType.bool else x * y


@translates("multiply_grad")
def multiply_grad(x: Value, y: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad * y, y, out_grad * x, axis)


@translates("divide")
def divide(x: Value, y: Value) -> Value:
    return x / y


@translates("divide_grad")
def divide_grad(x: Value, y: Value, out: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad / y, y, -out_grad * (out / y), axis)


@translates("add_n")
def add_n(inputs: list[Value]) -> Value:
    return functools.reduce(operator.add, (ir.with_shape(x, inputs[0].shape) for x in inputs))


@translates("scale")
def scale(x: Value, scale: Value, *, bias: Number, bias_after_scale: bool) -> Value:
    factor, bias = scalar(scale, x.dtype), number(bias, x.dtype)
    return x * factor + bias if bias_after_scale else (x + bias) * factor


def _higher_rank_first(x: Value, y: Value) -> tuple[Value, Value]:
    """Orders the operands as Paddle's kernels do, which decides a tie between 0.0 and -0.0."""
    return (y, x) if x.rank < y.rank else (x, y)


@translates("maximum")
def maximum(x: Value, y: Value) -> Value:
    return ir.maximum(*_higher_rank_first(x, y))


@translates("minimum")
def minimum(x: Value, y: Value) -> Value:
    return ir.minimum(*_higher_rank_first(x, y))


def _share(wins: Value, tie: Value, gradient: Value) -> Value:
    return ir.where(wins, gradient, ir.where(tie, gradient * 0.5, 0))


@translates("maximum_grad")
def maximum_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    tie = ir.equal(x, y)
    return _gradients(x, _share(x > y, tie, out_grad), y, _share(y > x, tie, out_grad))


@translates("minimum_grad")
def minimum_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    return maximum_grad(-x, -y, out_grad)


@translates("fmax")
def fmax(x: Value, y: Value) -> Value:
    """Returns the maximum, where a number beats NaN."""
    require(x.dtype.is_float, "Paddle compares integers as floats")
    x, y = _higher_rank_first(x, y)
    return ir.where((x > y) | ir.is_nan(y), x, y)


@translates("fmin")
def fmin(x: Value, y: Value) -> Value:
    return -fmax(-x, -y)


@translates("fmax_grad")
def fmax_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    x_wins = ((x >= y) | ir.is_nan(y)).astype(x.dtype)
    return _gradients(x, out_grad * x_wins, y, out_grad * (1 - x_wins))


@translates("fmin_grad")
def fmin_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    return fmax_grad(-x, -y, out_grad)


@translates("heaviside")
def heaviside(x: Value, y: Value) -> Value:
    return ir.where(ir.equal(x, 0), y, (x > 0).astype(x.dtype))


@translates("heaviside_grad")
def heaviside_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    return _gradients(x, out_grad * 0, y, out_grad * ir.equal(x, 0).astype(x.dtype))


@translates("copysign")
def copysign(x: Value, y: Value) -> Value:
    return ir.copysign(x, y)


@translates("copysign_grad")
def copysign_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    dx = ir.where(ir.equal(x, 0), x, out_grad * (ir.copysign(x, y) / x))
    return {"x_grad": _unbroadcast(dx, x, y), "y_grad": ir.full_like(y, 0)}


@translates("clip")
def clip(x: Value, min: Value, max: Value) -> Value:
    low, high = scalar(min, x.dtype), scalar(max, x.dtype)
    ir.check(high < low, high, "max must not be less than min")
    return ir.clip(x, low, high)


@translates("clip_grad")
def clip_grad(x: Value, out_grad: Value, min: Value, max: Value) -> Value:
    return ir.where((x >= scalar(min, x.dtype)) & (x <= scalar(max, x.dtype)), out_grad, 0)


@translates("lerp")
def lerp(x: Value, y: Value, weight: Value) -> Value:
    """Interpolates from the nearer end, so that the result is exact at both ends."""
    return ir.where(ir.absolute(weight) < 0.5, x + weight * (y - x), y - (1 - weight) * (y - x))


@translates("lerp_grad")
def lerp_grad(x: Value, y: Value, weight: Value, out: Value, out_grad: Value) -> Outputs:
    return {
        "x_grad": ir.sum_to(out_grad * (1 - weight), x.shape),
        "y_grad": ir.sum_to(out_grad * weight, y.shape),
    }


def _floored_division(x: Value, y: Value) -> tuple[Value, Value]:
    """Returns the quotient and the remainder, as Python's `divmod` does."""
    if not x.dtype.is_float:
        ir.check(ir.equal(y, 0), y, "an integer divisor must not be zero")
        return x // y, x - x // y * y
    rest = ir.fmod(x, y)
    overshot = ir.not_equal(rest, 0) & ((rest < 0) ^ (y < 0))
    quotient = ir.round_even((x - rest) / y) - overshot.astype(x.dtype)
    return ir.where(ir.equal(y, 0), x / y, quotient), ir.where(overshot, rest + y, rest)


@translates("floor_divide")
def floor_divide(x: Value, y: Value) -> Value:
    return _floored_division(x, y)[0]


@translates("trunc_divide")
def trunc_divide(x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        return trunc(x / y)
    quotient, rest = _floored_division(x, y)
    return quotient + ((quotient < 0) & ir.not_equal(rest, 0)).astype(x.dtype)


@translates("remainder")
def remainder(x: Value, y: Value) -> Value:
    return _floored_division(x, y)[1]


@translates("remainder_grad")
def remainder_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    return _gradients(x, out_grad, y, -out_grad * floor_divide(x, y))


@translates("pow")
def power(x: Value, *, y: Number) -> Value:
    """Raises `x` to the power `y`.

    Common exponents use products and roots, which are far faster.
    """
    if isinstance(y, Value):
        return elementwise_pow(x, y.astype(x.dtype))
    if not x.dtype.is_float:
        require(y >= 0 and y % 1 == 0, f"integers cannot be raised to the power {y}")
    elif y % 0.5 != 0 or abs(y) > MAX_MULTIPLIED_EXPONENT:
        return ir.power(x, y)
    if y < 0:
        return 1 / power(x, y=-y)
    if y % 1:  # unlike a square root, a power of -0 or of -inf is positive
        base = ir.where(ir.equal(x, -math.inf), math.inf, x + 0)
        return power(base, y=y // 1) * ir.sqrt(base)
    if y < 2:
        return x if y else ir.full_like(x, 1)
    root = power(x, y=y // 2)
    return root * root * power(x, y=y % 2)


@translates("pow_grad")
def power_grad(x: Value, out_grad: Value, *, y: Number) -> Value:
    if isinstance(y, Value):
        y = y.astype(x.dtype)
        return ir.where(ir.equal(y, 0), 0, out_grad * (y * power(x, y=y - 1)))
    return out_grad * (y * power(x, y=y - 1)) if y else ir.full_like(x, 0)


@translates("elementwise_pow")
def elementwise_pow(x: Value, y: Value) -> Value:
    match ir.known_elements(y):
        case [int(exponent) | float(exponent)]:
            return power(x, y=exponent).broadcast_to(ir.broadcast_shapes(x.shape, y.shape))
    require(x.dtype.is_float, "the exponent of integers is known only at run time")
    return ir.power(x, y)


@translates("elementwise_pow_grad")
def elementwise_pow_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    by_base = ir.where(ir.equal(y, 0), 0, y * elementwise_pow(x, y - 1))
    by_exponent = ir.where(ir.equal(x, 0) & (y >= 0), 0, elementwise_pow(x, y) * ir.log(x))
    return _gradients(x, out_grad * by_base, y, out_grad * by_exponent)
