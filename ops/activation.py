"""Activations."""

from paddle_bridge import ir
from paddle_bridge.ir import Value

from .registry import translates


@translates("relu")
def relu(x: Value) -> Value:
    return ir.relu(x)


@translates("relu_grad")
def relu_grad(out: Value, out_grad: Value) -> Value:
    return ir.where(out > 0, out_grad, 0)


@translates("tanh")
def tanh(x: Value) -> Value:
    return ir.tanh(x)


@translates("tanh_grad")
def tanh_grad(out: Value, out_grad: Value) -> Value:
    return out_grad * (1 - out * out)


@translates("sigmoid")
def sigmoid(x: Value) -> Value:
    return 1 / (1 + ir.exp(-x))


@translates("sigmoid_grad")
def sigmoid_grad(out: Value, out_grad: Value) -> Value:
    return out_grad * out * (1 - out)
