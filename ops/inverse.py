"""Translates inverse trigonometric and hyperbolic functions, and the logit."""

import math

from paddle_bridge import ir
from paddle_bridge.ir import Value

from .registry import Outputs, translates

_HUGE = 2.0**28  # Above this, `x * x + 1` rounds to `x * x` even in float64.


@translates("atan")
def atan(x: Value) -> Value:
    return ir.atan(x)


@translates("atan_grad")
def atan_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / (1 + x * x)


@translates("atan2")
def atan2(x: Value, y: Value) -> Value:
    """Returns the angle of the point `(y, x)`. A zero's sign picks its side of an axis."""
    rise, run = ir.absolute(x), ir.absolute(ir.with_shape(y, x.shape))
    slope = ir.where(ir.equal(rise, run), (rise > 0).astype(x.dtype), rise / run)
    acute = ir.atan(slope)
    return ir.copysign(ir.where(ir.copysign(1, y) < 0, math.pi - acute, acute), x)


@translates("atan2_grad")
def atan2_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    squared = x * x + ir.with_shape(y, x.shape) * y
    return {"x_grad": out_grad * y / squared, "y_grad": -out_grad * x / squared}


@translates("asin")
def asin(x: Value) -> Value:
    return ir.atan(x / ir.sqrt((1 - x) * (1 + x)))


@translates("asin_grad")
def asin_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / ir.sqrt(1 - x * x)


@translates("acos")
def acos(x: Value) -> Value:
    return 2 * ir.atan(ir.sqrt((1 - x) / (1 + x)))


@translates("acos_grad")
def acos_grad(x: Value, out_grad: Value) -> Value:
    return -asin_grad(x, out_grad)


def _log1p_or_asymptote(x: Value, excess: Value) -> Value:
    """Returns `log(1 + excess)`, or `log(2 * x)` where `x` is huge and `excess` may overflow."""
    is_huge = x > _HUGE
    logarithm = ir.log1p(ir.where(is_huge, x - 1, excess))
    return ir.where(is_huge, logarithm + math.log(2), logarithm)


@translates("asinh")
def asinh(x: Value) -> Value:
    size = ir.absolute(x)
    return ir.copysign(_log1p_or_asymptote(size, size + x * x / (1 + ir.sqrt(1 + x * x))), x)


@translates("asinh_grad")
def asinh_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / ir.sqrt(x * x + 1)


@translates("acosh")
def acosh(x: Value) -> Value:
    return _log1p_or_asymptote(x, x - 1 + ir.sqrt(x - 1) * ir.sqrt(x + 1))


@translates("acosh_grad")
def acosh_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / ir.sqrt(x * x - 1)


@translates("atanh")
def atanh(x: Value) -> Value:
    size = ir.absolute(x)
    return ir.copysign(0.5 * ir.log1p(2 * size / (1 - size)), x)


@translates("atanh_grad")
def atanh_grad(x: Value, out_grad: Value) -> Value:
    return out_grad / (1 - x * x)


@translates("logit")
def logit(x: Value, *, eps: float) -> Value:
    if eps:
        x = ir.maximum(ir.minimum(x, 1 - eps), eps)
    return ir.log(x / (1 - x))


@translates("logit_grad")
def logit_grad(x: Value, out_grad: Value, *, eps: float) -> Value:
    is_outside = (x < eps) | (x > 1 - eps)
    return ir.where(is_outside, 0 if eps else math.nan, out_grad * (1 / ((1 - x) * x)))
