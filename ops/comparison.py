"""Comparisons."""

from paddle_bridge import ir
from paddle_bridge.ir import Value

from .registry import require, translates


@translates("not_equal")
def not_equal(x: Value, y: Value) -> Value:
    require(not x.dtype.is_float, "Paddle compares floats with a tolerance")
    return ir.not_equal(x, y)
