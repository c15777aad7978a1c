"""Translates mathematical functions of one tensor."""

import math

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value

from .registry import require, translates

_VECTOR_BYTES = 32  # Paddle's wheels are built for AVX.


@translates("sign")
def sign(x: Value) -> Value:
    """Returns the sign of `x`. NaN stays NaN, and either zero gives +0."""
    return ir.where(x > 0, 1, ir.where(x < 0, -1, x + 0))


@translates("abs")
def absolute(x: Value) -> Value:
    return ir.absolute(x)


@translates("abs_grad")
def absolute_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * sign(x)


@translates("square")
def square(x: Value) -> Value:
    return x * x


@translates("square_grad")
def square_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * 2 * x


@translates("sqrt")
def sqrt(x: Value) -> Value:
    return ir.sqrt(x)


@translates("sqrt_grad")
def sqrt_grad(out: Value, out_grad: Value) -> Value:
    return 0.5 * out_grad / out


@translates("rsqrt")
def rsqrt(x: Value) -> Value:
    return ir.rsqrt(x)


@translates("rsqrt_grad")
def rsqrt_grad(out: Value, out_grad: Value) -> Value:
    return -0.5 * out_grad * out * out * out


@translates("reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@translates("reciprocal_grad")
def reciprocal_grad(out: Value, out_grad: Value) -> Value:
    return -out_grad * out * out


@translates("exp")
def exp(x: Value) -> Value:
    """Keeps Paddle's floor, by which `log(exp(x))` and `exp(x) / exp(y)` stay finite.

    Its vector code has the floor. The elements after the last whole vector do not.
    """
    floor = -709.784 if x.dtype is DType.float64 else -88.723
    is_floored = x < floor
    if (rest := x.size % (_VECTOR_BYTES // x.dtype.itemsize)) != 0:
        is_floored &= ir.iota([x.size], 0).reshape(x.shape) < x.size - rest
    return ir.exp(ir.where(is_floored, floor, x))


@translates("exp_grad")
def exp_grad(out: Value, out_grad: Value) -> Value:
    return out_grad * out


@translates("expm1")
def expm1(x: Value) -> Value:
    """Returns `exp(x) - 1` in a form that subtracts nothing, and so stays accurate near 0."""
    return ir.tanh(0.5 * x) * (ir.exp(x) + 1)


@translates("expm1_grad")
def expm1_grad(out: Value, out_grad: Value) -> Value:
    return out_grad * (out + 1)


@translates("log")
def log(x: Value) -> Value:
    return ir.log(x)


@translates("log_grad")
def log_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / x


@translates("log1p")
def log1p(x: Value) -> Value:
    return ir.log1p(x)


@translates("log1p_grad")
def log1p_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / (1 + x)


def _log_to_base(x: Value, base: int) -> Value:
    """Computes the logarithm in double precision, so that `floor(log2(8))` is 3."""
    require(x.dtype is DType.float32, f"{x.dtype} is not supported")
    return (ir.log(x.astype(DType.float64)) / math.log(base)).astype(x.dtype)


@translates("log2")
def log2(x: Value) -> Value:
    return _log_to_base(x, 2)


@translates("log2_grad")
def log2_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / (x * math.log(2))


@translates("log10")
def log10(x: Value) -> Value:
    return _log_to_base(x, 10)


@translates("log10_grad")
def log10_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / (x * math.log(10))


@translates("sin")
def sin(x: Value) -> Value:
    return ir.sin(x)


@translates("sin_grad")
def sin_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * ir.cos(x)


@translates("cos")
def cos(x: Value) -> Value:
    return ir.cos(x)


@translates("cos_grad")
def cos_grad(x: Value, out_grad: Value) -> Value:
    return -out_grad * ir.sin(x)


@translates("tan")
def tan(x: Value) -> Value:
    return ir.sin(x) / ir.cos(x)


@translates("tan_grad")
def tan_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / square(ir.cos(x))


@translates("sinh")
def sinh(x: Value) -> Value:
    return ir.tanh(x) * cosh(x)


@translates("sinh_grad")
def sinh_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * cosh(x)


@translates("cosh")
def cosh(x: Value) -> Value:
    root = ir.exp(0.5 * ir.absolute(x))  # `exp(x)` would overflow before the result does
    return 0.5 * root * root + 0.5 / root / root


@translates("cosh_grad")
def cosh_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * sinh(x)


@translates("erf")
def erf(x: Value) -> Value:
    return ir.erf(x)


@translates("erf_grad")
def erf_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * (2 / math.sqrt(math.pi)) * ir.exp(-x * x)


@translates("floor")
def floor(x: Value) -> Value:
    return ir.floor(x) if x.dtype.is_float else x


@translates("ceil")
def ceil(x: Value) -> Value:
    return -floor(-x)


@translates("trunc")
def trunc(input: Value) -> Value:
    return ir.where(input < 0, ceil(input), floor(input))


@translates("round", "rint")
def round_(x: Value, *, decimals: int = 0) -> Value:
    if not x.dtype.is_float:
        return x
    unit = 10.0 ** abs(decimals)
    return ir.round_even(x * unit) / unit if decimals >= 0 else ir.round_even(x / unit) * unit


@translates("floor_grad", "ceil_grad", "trunc_grad", "round_grad", "rint_grad")
def rounding_grad(out_grad: Value) -> Value:
    return ir.full_like(out_grad, 0)
