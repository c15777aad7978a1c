"""A served model's parameters, which nothing can overwrite."""

from paddle_bridge.ir import Value
from paddle_bridge.ir.weights import Weight

from .registry import translates


@translates("builtin.parameter")
def parameter(*, weight: Weight) -> Value:
    return weight.as_value()
