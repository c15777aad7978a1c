"""Defines epilogues: the bias and activation that a library kernel applies before it stores."""

import math
from collections.abc import Callable

from paddle_bridge.ir import elementwise, views
from paddle_bridge.ir.graph import Value

GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Value) -> Value:
    return 1 / (1 + elementwise.exp(-x))


def gelu_gate(x: Value, approximate: bool) -> Value:
    """Returns the normal CDF. The approximation `(1 + tanh(u)) / 2` equals `sigmoid(2 * u)`."""
    if approximate:
        return sigmoid(x * (GELU_SLOPE + GELU_SLOPE * GELU_CUBIC * (x * x)))
    return 0.5 + 0.5 * elementwise.erf(x * math.sqrt(0.5))


# Passes recognise an activation by this very arithmetic. Those that oneDNN computes with a clamp
# that loses NaN, such as sigmoid and relu6, are left out.
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "": lambda x: x,
    "relu": elementwise.relu,
    "hardswish": lambda x: x * elementwise.clip(x * (1 / 6) + 0.5, 0, 1),
    "swish": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * gelu_gate(x, approximate=False),
    "gelu_tanh": lambda x: x * gelu_gate(x, approximate=True),
}


def epilogue(x: Value, bias: Value | None, channel_axis: int, activation: str) -> Value:
    if bias is not None:
        bias = views.with_shape(bias, [x.shape[channel_axis]], "the bias")
        x = x + views.along(bias, channel_axis, x.rank)
    return ACTIVATIONS[activation](x)
