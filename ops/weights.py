"""Translates a served model's parameters, which are constants because nothing overwrites them."""

from paddle_bridge.ir import Value
from paddle_bridge.ir.weights import Weight

from .registry import translates


@translates("builtin.parameter")
def parameter(*, weight: Weight) -> Value:
    return weight.as_value()
