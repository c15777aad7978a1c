"""What a library kernel can do to its result before it stores it."""

from collections.abc import Callable

from .. import elementwise, views
from ..graph import Value

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {"": lambda x: x, "relu": elementwise.relu}


def epilogue(x: Value, bias: Value | None, channel_axis: int, activation: str) -> Value:
    if bias is not None:
        bias = views.with_shape(bias, [x.shape[channel_axis]], "the bias")
        x = x + views.along(bias, channel_axis, x.rank)
    return ACTIVATIONS[activation](x)
