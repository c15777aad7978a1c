"""Comparisons."""

from paddle_bridge import ir
from paddle_bridge.ir import Value

from .registry import translates


@translates("equal")
def equal(x: Value, y: Value) -> Value:
    """Paddle takes floats to be equal when they are closer than 1e-8."""
    same = ir.equal(x, y)
    return same | (ir.absolute(x - y) < 1e-8) if x.dtype.is_float else same


@translates("not_equal")
def not_equal(x: Value, y: Value) -> Value:
    return ~equal(x, y)
