"""Elementwise arithmetic on several tensors, with broadcasting."""

import functools
import operator

from paddle_bridge import ir
from paddle_bridge.ir import Value

from .registry import Outputs, require, scalar, translates


def _gradients(x: Value, dx: Value, y: Value, dy: Value, axis: int) -> Outputs:
    """Each is summed over the axes along which its operand was broadcast."""
    require(axis in (-1, abs(x.rank - y.rank)), f"broadcasting at axis {axis} is not supported")
    return {"x_grad": _unbroadcast(dx, x, y), "y_grad": _unbroadcast(dy, y, x)}


def _unbroadcast(gradient: Value, operand: Value, other: Value) -> Value:
    shape = ir.broadcast_shapes(operand.shape, other.shape)
    return ir.sum_to(gradient.broadcast_to(shape), operand.shape)


@translates("add")
def add(x: Value, y: Value) -> Value:
    return x + y


@translates("add_grad")
def add_grad(x: Value, y: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad, y, out_grad, axis)


@translates("subtract")
def subtract(x: Value, y: Value) -> Value:
    return x - y


@translates("subtract_grad")
def subtract_grad(x: Value, y: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad, y, -out_grad, axis)


@translates("multiply")
def multiply(x: Value, y: Value) -> Value:
    return x * y


@translates("multiply_grad")
def multiply_grad(x: Value, y: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad * y, y, out_grad * x, axis)


@translates("divide")
def divide(x: Value, y: Value) -> Value:
    return x / y


@translates("divide_grad")
def divide_grad(x: Value, y: Value, out: Value, out_grad: Value, *, axis: int) -> Outputs:
    return _gradients(x, out_grad / y, y, -out_grad * (out / y), axis)


@translates("add_n")
def add_n(inputs: list[Value]) -> Value:
    return functools.reduce(operator.add, (ir.with_shape(x, inputs[0].shape) for x in inputs))


@translates("scale")
def scale(x: Value, scale: Value, *, bias: float, bias_after_scale: bool) -> Value:
    factor = scalar(scale, x.dtype)
    return x * factor + bias if bias_after_scale else (x + bias) * factor


@translates("sign")
def sign(x: Value) -> Value:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
