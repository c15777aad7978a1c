"""Repeats a captured call with Paddle's own ops, whose gradients can be differentiated again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from ...errors import BridgeError
from ..engine_op import Tensor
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
    generator_then = paddle.get_rng_state("cpu") if function.forward.draws else None

    def repeat() -> list[Tensor]:
        if versions(arguments) != versions_then or not guards.hold():
            name = type(layer).__name__
            raise BridgeError(f"a {name} or its input has changed since it was called. {_REMEDY}")
        args, kwargs = filled(hollow_arguments, arguments)
        statistics = [inputs[i] for i in function.overwritten]
        with paddle.enable_grad(), _preserved(statistics), _drawing_from(generator_then):
            result = layer.forward(*args, **kwargs)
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


@contextlib.contextmanager
def _drawing_from(earlier: Any) -> Iterator[None]:
    current = paddle.get_rng_state("cpu")
    paddle.set_rng_state(earlier or current, "cpu")
    try:
        yield
    finally:
        paddle.set_rng_state(current, "cpu")
