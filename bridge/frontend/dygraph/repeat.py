"""Repeats a captured call with Paddle's own ops, whose gradients can be differentiated again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import paddle

from ... import ir
from ...errors import BridgeError
from ...ir.evaluate import evaluate
from ...ops.dropout import kept_at_random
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

    def repeat(keys: Sequence[Tensor]) -> list[Tensor]:
        if versions(arguments) != versions_then or not guards.hold():
            name = type(layer).__name__
            raise BridgeError(f"a {name} or its input has changed since it was called. {_REMEDY}")
        args, kwargs = filled(hollow_arguments, arguments)
        statistics = [inputs[i] for i in function.overwritten]
        with paddle.enable_grad(), _preserved(statistics), _masks_from(keys):
            return hollowed(layer.forward(*args, **kwargs), paddle.Tensor)[1]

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
def _masks_from(keys: Sequence[Tensor]) -> Iterator[None]:
    """Dropout has to drop what the engine dropped."""
    unused, stock = list(keys), paddle._C_ops.dropout

    def dropout(x: Tensor, seed: None, p: float, is_test: bool, mode: str, *rest: Any) -> Tensor:
        if is_test or not unused:
            return stock(x, seed, p, is_test, mode, *rest)
        with ir.tracing():
            key = ir.placeholder("key", ir.DType.int64, ())
            graph = ir.Graph((key,), (kept_at_random(key, tuple(x.shape), p),))
        [kept] = evaluate(graph, [unused.pop(0).numpy()])
        gain = 1 / (1 - p) if mode == "upscale_in_train" and p < 1 else 1
        return x * paddle.to_tensor(np.where(kept, gain, 0), x.dtype)

    with mock.patch.object(paddle._C_ops, "dropout", dropout):
        yield
    if unused:
        raise BridgeError(f"a layer's random numbers cannot be drawn again. {_REMEDY}")
