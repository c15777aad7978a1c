"""Approximates, within 4e-7, the float32 functions that LLVM cannot vectorise by itself."""

import math
from collections.abc import Callable, Sequence

from paddle_bridge.codegen.expr import Expr, apply, bitcast, cast, constant, select
from paddle_bridge.ir import DType

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127

# This fits (erfc(x) ** (-1 / 8) - 1) / x on [0, 4], with the least relative error in erf.
_ROOT_OF_ERFC = (
    0.141047385,
    0.0895255416,
    0.0245274098,
    0.00344458742,
    0.00116938493,
    0.000449675669,
    -8.59636565e-05,
    3.40628189e-05,
)

# This fits atan(x) / x as a polynomial in x ** 2 on [0, 1], with the least relative error.
_ATAN = (
    *(1, -0.333331527, 0.199937727, -0.142110544, 0.106660004),
    *(-0.0755220426, 0.0432117319, -0.0163678429, 0.00292066965),
)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = constant(x.dtype.round(coefficients[-1]), x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = apply("fma", result, x, coefficient)
    return result


def _odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    return apply("multiply", x, _polynomial(apply("multiply", x, x), coefficients))


def _power_of_two(exponent: Expr) -> Expr:
    biased = apply("add", exponent, _EXPONENT_BIAS)
    return bitcast(apply("multiply", biased, 1 << _MANTISSA_BITS), DType.float32)


def _one_minus(x: Expr) -> Expr:
    return apply("add", apply("negate", x), 1)


def _exp_in_parts(x: Expr) -> tuple[Expr, Expr]:
    """Returns a number near 1, and the exponent of the power of two that scales it to `exp(x)`."""
    n = apply("round_even", apply("multiply", x, 1 / math.log(2)))
    rest = apply("fma", n, -_LN2_LOW, apply("fma", n, -_LN2_HIGH, x))
    return _polynomial(rest, [1 / math.factorial(k) for k in range(8)]), cast(n, DType.int32)


def _moderate_exp(x: Expr) -> Expr:
    """Returns `exp(x)` for an operand that is known to lie within 80 of zero, or is NaN."""
    result, exponent = _exp_in_parts(x)
    return apply("multiply", result, _power_of_two(exponent))


def _at_most(x: Expr, limit: float) -> Expr:
    """Clamps `x` from above, keeping NaN. This form compiles to one instruction."""
    return select(apply("less", constant(limit, x.dtype), x), limit, x)


def exp(x: Expr) -> Expr:
    result, whole = _exp_in_parts(_at_most(select(apply("less", x, -104), -104, x), 89.0))
    # Scaling in two halves overflows and underflows exactly where the true result does.
    half = apply("shift_right", whole, 1)
    for exponent in (half, apply("subtract", whole, half)):
        result = apply("multiply", result, _power_of_two(exponent))
    return result


def log(x: Expr) -> Expr:
    bits = bitcast(x, DType.int32)
    # A denormal's bits are its value in units of 2**-149.
    denormal = apply("less", bits, 1 << _MANTISSA_BITS)
    normal = select(denormal, bitcast(cast(bits, DType.float32), DType.int32), bits)
    root_half = 0x3F3504F3
    exponent = apply("shift_right", apply("subtract", normal, root_half), _MANTISSA_BITS)
    scaled = apply("subtract", normal, apply("multiply", exponent, 1 << _MANTISSA_BITS))
    mantissa = bitcast(scaled, DType.float32)  # between the square roots of 1/2 and 2
    n = cast(select(denormal, apply("subtract", exponent, 149), exponent), DType.float32)
    s = apply("divide", apply("subtract", mantissa, 1), apply("add", mantissa, 1))
    result = _odd_series(s, [2 / k for k in (1, 3, 5, 7, 9)])
    result = apply("fma", n, _LN2_HIGH, apply("fma", n, _LN2_LOW, result))
    result = select(apply("less", x, math.inf), result, x)
    result = select(apply("less", bits, 0), math.nan, result)
    return select(apply("equal", apply("bit_and", bits, 0x7FFFFFFF), 0), -math.inf, result)


def tanh(x: Expr) -> Expr:
    size = _at_most(apply("absolute", x), 16.0)
    near_zero = _odd_series(x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    grown = apply("add", _moderate_exp(apply("add", size, size)), 1)
    elsewhere = _one_minus(apply("divide", constant(2.0, x.dtype), grown))
    return select(apply("less", size, 0.4), near_zero, apply("copysign", elsewhere, x))


def erf(x: Expr) -> Expr:
    """Computes the odds `erf / erfc`, from which both a small result and one near 1 are exact."""
    size = _at_most(apply("absolute", x), 4.0)
    odds = apply("multiply", size, _polynomial(size, _ROOT_OF_ERFC))
    for _ in range(3):  # each squares 1 + odds
        odds = apply("fma", odds, odds, apply("add", odds, odds))
    tail = apply("divide", constant(1.0, x.dtype), apply("add", odds, 1))
    result = select(apply("less", odds, 1), apply("multiply", odds, tail), _one_minus(tail))
    return apply("copysign", result, x)


def atan(x: Expr) -> Expr:
    """Computes the complement of a steep angle, whose tangent is the reciprocal."""
    size, one = apply("absolute", x), constant(1.0, x.dtype)
    is_steep = apply("less", one, size)
    angle = _odd_series(select(is_steep, apply("divide", one, size), size), _ATAN)
    complement = apply("subtract", constant(x.dtype.round(math.pi / 2), x.dtype), angle)
    return apply("copysign", select(is_steep, complement, angle), x)


FLOAT32_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    function.__name__: function for function in (exp, log, tanh, erf, atan)
}
