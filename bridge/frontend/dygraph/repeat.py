"""Repeats a captured call with Paddle's own ops, whose gradients can be differentiated again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from ...errors import BridgeError
from ..engine_op import Tensor
from .dropout import drawing_from
from .function import Function, Repeat, versions
from .guards import Guards
from .nests import filled, hollowed

_REMEDY = "Set FLAGS_bridge_eager=0 to take gradients of gradients through this layer"


def repeater(
    layer: Any,
    hollow_arguments: Any,
    arguments: Sequence[Tensor],
    inputs: Sequence[Tensor],
    function: Function,
    guards: Guards,
) -> Repeat:
    versions_then = versions(arguments)

    def repeat(keys: Sequence[Tensor]) -> list[Tensor]:
        if versions(arguments) != versions_then or not guards.hold():
            name = type(layer).__name__
            raise BridgeError(f"a {name} or its input has changed since it was called. {_REMEDY}")
        args, kwargs = filled(hollow_arguments, arguments)
        statistics = [inputs[i] for i in function.overwritten]
        with paddle.enable_grad(), _preserved(statistics), drawing_from(keys) as unused:
            result = layer.forward(*args, **kwargs)
        if unused:
            raise BridgeError(f"a layer's random numbers cannot be drawn again. {_REMEDY}")
        return hollowed(result, paddle.Tensor)[1]

    return repeat


@contextlib.contextmanager
def _preserved(tensors: Sequence[Tensor]) -> Iterator[None]:
    values = [tensor.numpy() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.set_value(value)
