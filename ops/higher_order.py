"""Translates gradients of gradients.

A double gradient is the vector-Jacobian product of a gradient op, and a triple one that of a double
one. Paddle builds those of many other ops from first-order ops.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from paddle_bridge import ir
from paddle_bridge.ir import Shape, Value

from . import activation, arithmetic, convolution, pooling, unary
from .matmul import matmul, matmul_grad
from .registry import Ints, Number, number, require, translates

Term: TypeAlias = Value | None  # None is a gradient that is absent, and so zero
Gradients: TypeAlias = tuple[Value, ...]


def _product(first: Term, *others: Term | float) -> Term:
    for factor in others:
        first = None if first is None or factor is None else first * factor
    return first


def _sum(like: Value, *terms: Term) -> Value:
    present = [term.broadcast_to(like.shape) for term in terms if term]
    return functools.reduce(operator.add, present) if present else ir.full_like(like, 0)


# The ops in this section have one operand.


class _Slope(NamedTuple):
    """A slope is the factor `f` in `dx = dy * f(x)`, with its first two derivatives.

    `x` is the op's saved tensor, which is either its input or its output.
    """

    x: Value
    value: Value
    first: Value | float
    second: Value | float | None = None

    def double_grad(self, dy: Term, ddx: Value) -> Gradients:
        """Returns the gradients of `x` and of `dy`."""
        return _sum(self.x, _product(dy, self.first, ddx)), self.value * ddx

    def triple_grad(self, dy: Term, ddx: Term, of_x: Term, of_dy: Term) -> Gradients:
        """Returns the gradients of `x`, `dy` and `ddx`.

        `of_x` and `of_dy` are the cotangents of the two results of `double_grad`.
        """
        x, value, first, second = self
        return (
            _sum(x, _product(of_x, dy, second, ddx), _product(of_dy, first, ddx)),
            _sum(x, _product(of_x, first, ddx)),
            _sum(x, _product(of_x, dy, first), _product(of_dy, value)),
        )


def _of_tanh(out: Value) -> _Slope:
    return _Slope(out, 1 - out * out, -2 * out, -2)


def _of_sigmoid(out: Value) -> _Slope:
    return _Slope(out, out * (1 - out), 1 - 2 * out, -2)


def _of_sin(x: Value) -> _Slope:
    return _Slope(x, ir.cos(x), -ir.sin(x), -ir.cos(x))


def _of_cos(x: Value) -> _Slope:
    return _Slope(x, -ir.sin(x), -ir.cos(x), ir.sin(x))


def _of_power(x: Value, y: Number) -> _Slope:
    y, value = number(y, x.dtype), arithmetic.power_grad(x, ir.full_like(x, 1), y=y)
    first = arithmetic.power_grad(x, ir.full_like(x, 1) * y, y=y - 1)
    second = arithmetic.power_grad(x, ir.full_like(x, 1) * (y * (y - 1)), y=y - 2)
    # A factor of 0 hides the infinity that a negative power has at 0.
    exponent = ir.full_like(x, 1) * y
    first = ir.where(ir.equal(exponent, 0), 0, first)
    return _Slope(x, value, first, ir.where(ir.equal(exponent * (exponent - 1), 0), 0, second))


@translates("tanh_double_grad")
def tanh_double_grad(out: Value, grad_out: Value, grad_x_grad: Value) -> Gradients:
    return _of_tanh(out).double_grad(grad_out, grad_x_grad)


@translates("tanh_triple_grad")
def tanh_triple_grad(
    out: Value,
    grad_out_forward: Value,
    grad_x_grad_forward: Value,
    grad_out_new_grad: Value | None,
    grad_out_grad_grad: Value | None,
) -> Gradients:
    return _of_tanh(out).triple_grad(
        grad_out_forward, grad_x_grad_forward, grad_out_new_grad, grad_out_grad_grad
    )


@translates("sigmoid_double_grad")
def sigmoid_double_grad(out: Value, grad_out: Value, grad_x_grad: Value) -> Gradients:
    return _of_sigmoid(out).double_grad(grad_out, grad_x_grad)


@translates("sigmoid_triple_grad")
def sigmoid_triple_grad(
    out: Value,
    fwd_grad_out: Value,
    grad_grad_x: Value,
    grad_out_grad: Value | None,
    grad_grad_out_grad: Value | None,
) -> Gradients:
    return _of_sigmoid(out).triple_grad(
        fwd_grad_out, grad_grad_x, grad_out_grad, grad_grad_out_grad
    )


def _define_trigonometric(name: str, slope: Callable[[Value], _Slope]) -> None:
    @translates(f"{name}_double_grad")
    def double_grad(x: Value, grad_out: Value | None, grad_x_grad: Value) -> Gradients:
        return slope(x).double_grad(grad_out, grad_x_grad)

    @translates(f"{name}_triple_grad")
    def triple_grad(
        x: Value,
        grad_out_forward: Value | None,
        grad_x_grad_forward: Value | None,
        grad_x_grad: Value | None,
        grad_out_grad_grad: Value | None,
    ) -> Gradients:
        return slope(x).triple_grad(
            grad_out_forward, grad_x_grad_forward, grad_x_grad, grad_out_grad_grad
        )


_define_trigonometric("sin", _of_sin)
_define_trigonometric("cos", _of_cos)


@translates("pow_double_grad")
def pow_double_grad(x: Value, grad_out: Value, grad_x_grad: Value, *, y: Number) -> Gradients:
    return _of_power(x, y).double_grad(grad_out, grad_x_grad)


@translates("pow_triple_grad")
def pow_triple_grad(
    x: Value,
    grad_out: Value,
    grad_grad_x: Value,
    grad_x_grad: Value | None,
    grad_grad_out_grad: Value | None,
    *,
    y: Number,
) -> Gradients:
    return _of_power(x, y).triple_grad(grad_out, grad_grad_x, grad_x_grad, grad_grad_out_grad)


@translates("square_double_grad")
def square_double_grad(x: Value, grad_out: Value, grad_x_grad: Value) -> Gradients:
    return _Slope(x, 2 * x, 2).double_grad(grad_out, grad_x_grad)


@translates("log_double_grad")
def log_double_grad(x: Value, grad_out: Value, grad_x_grad: Value) -> Gradients:
    return -grad_out * grad_x_grad / (x * x), grad_x_grad / x


@translates("sqrt_double_grad")
def sqrt_double_grad(out: Value, grad_x: Value, grad_x_grad: Value) -> Gradients:
    return -grad_x * grad_x_grad / out, unary.sqrt_grad(out, grad_x_grad)


@translates("rsqrt_double_grad")
def rsqrt_double_grad(out: Value, grad_x: Value, grad_x_grad: Value) -> Gradients:
    return 3 / out * grad_x * grad_x_grad, unary.rsqrt_grad(out, grad_x_grad)


@translates("softplus_double_grad")
def softplus_double_grad(
    x: Value, grad_out: Value, grad_x_grad: Value, *, beta: float, threshold: float
) -> Gradients:
    gate, is_linear = activation.sigmoid(x * beta), x * beta > threshold
    bend = beta * gate * activation.sigmoid(-x * beta)
    slope = _Slope(x, ir.where(is_linear, 1, gate), ir.where(is_linear, 0, bend))
    return slope.double_grad(grad_out, grad_x_grad)


@translates("elu_double_grad")
def elu_double_grad(x: Value, grad_out: Value, grad_x_grad: Value, *, alpha: float) -> Gradients:
    bend = ir.where(x > 0, 0, alpha * ir.exp(x))
    return _Slope(x, ir.where(x > 0, 1, bend), bend).double_grad(grad_out, grad_x_grad)


@translates("celu_double_grad")
def celu_double_grad(x: Value, grad_out: Value, grad_x_grad: Value, *, alpha: float) -> Gradients:
    slope = ir.where(x > 0, 1, ir.exp(x / alpha))
    return _Slope(x, slope, ir.where(x > 0, 0, slope / alpha)).double_grad(grad_out, grad_x_grad)


# These ops are piecewise linear, so their double gradient has a result only for `grad_out`.


@translates("relu_double_grad")
def relu_double_grad(out: Value, grad_x_grad: Value) -> Value:
    return activation.relu_grad(out, grad_x_grad)


@translates("leaky_relu_double_grad")
def leaky_relu_double_grad(x: Value, grad_x_grad: Value, *, negative_slope: float) -> Value:
    return ir.where(x > 0, grad_x_grad, grad_x_grad * negative_slope)


@translates("abs_double_grad")
def abs_double_grad(x: Value, grad_x_grad: Value) -> Value:
    return unary.absolute_grad(x, grad_x_grad)


@translates("reshape_double_grad")
def reshape_double_grad(grad_out: Value, grad_x_grad: Value) -> Value:
    return grad_x_grad.reshape(grad_out.shape)


@translates("pool2d_double_grad")
def pool2d_double_grad(
    x: Value | None,
    grad_x_grad: Value,
    *,
    kernel_size: Shape,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    exclusive: bool,
    global_pooling: bool,
    adaptive: bool,
    pooling_type: str,
    data_format: str,
) -> Value:
    require(pooling_type == "avg", "Paddle has none for a maximum")
    return pooling.pool(
        grad_x_grad, kernel_size=kernel_size, strides=strides, paddings=paddings,
        padding_algorithm=padding_algorithm, ceil_mode=ceil_mode, exclusive=exclusive,
        global_pooling=global_pooling, adaptive=adaptive, pooling_type=pooling_type,
        data_format=data_format,
    )  # fmt: skip


# The ops in this section have two operands.


def _require_trailing(axis: int) -> None:
    require(axis == -1, f"broadcasting at axis {axis} is not supported")


@translates("add_double_grad")
def add_double_grad(
    y: Value, grad_out: Value, grad_x_grad: Value | None, grad_y_grad: Value | None, *, axis: int
) -> Value:
    _require_trailing(axis)
    return _sum(grad_out, grad_x_grad, grad_y_grad)


@translates("subtract_double_grad")
def subtract_double_grad(
    y: Value, grad_out: Value, grad_x_grad: Value | None, grad_y_grad: Value | None, *, axis: int
) -> Value:
    return add_double_grad(y, grad_out, grad_x_grad, grad_y_grad and -grad_y_grad, axis=axis)


@translates("add_triple_grad")
def add_triple_grad(
    grad_grad_x: Value, grad_grad_y: Value, grad_grad_out_grad: Value, *, axis: int
) -> Gradients:
    _require_trailing(axis)
    return tuple(ir.sum_to(grad_grad_out_grad, x.shape) for x in (grad_grad_x, grad_grad_y))


@translates("divide_double_grad")
def divide_double_grad(
    y: Value,
    out: Value,
    grad_out: Value,
    grad_x: Value | None,
    grad_x_grad: Value | None,
    grad_y_grad: Value | None,
    *,
    axis: int,
) -> Gradients:
    _require_trailing(axis)
    dx = grad_out / y
    of_grad_out = _sum(out, grad_x_grad, _product(-out, grad_y_grad)) / y
    return ir.sum_to(-of_grad_out * dx, y.shape), _sum(out, _product(-dx, grad_y_grad)), of_grad_out


class _Bilinear(NamedTuple):
    """A bilinear op is linear in each of `x` and `y`, so its higher gradients reuse its first."""

    x: Value
    y: Value
    dout: Value
    apply: Callable[[Value, Value], Value]
    gradients: Callable[[Value, Value, Value], Gradients]

    def of_x(self, y: Term, dout: Term) -> Term:
        return self.gradients(self.x, y, dout)[0] if y and dout else None

    def of_y(self, x: Term, dout: Term) -> Term:
        return self.gradients(x, self.y, dout)[1] if x and dout else None

    def of_dout(self, x: Term, y: Term) -> Term:
        return self.apply(x, y) if x and y else None

    def double_grad(self, ddx: Term, ddy: Term) -> Gradients:
        x, y, dout, *_ = self
        return (
            _sum(x, self.of_x(ddy, dout)),
            _sum(y, self.of_y(ddx, dout)),
            _sum(dout, self.of_dout(ddx, y), self.of_dout(x, ddy)),
        )

    def triple_grad(self, ddx: Term, ddy: Term, gx: Term, gy: Term, gout: Term) -> Gradients:
        """Returns the gradients of `x`, `y`, `dout`, `ddx` and `ddy`.

        `gx`, `gy` and `gout` are the cotangents of the results of `double_grad`.
        """
        x, y, dout, *_ = self
        return (
            _sum(x, self.of_x(ddy, gout)),
            _sum(y, self.of_y(ddx, gout)),
            _sum(dout, self.of_dout(gx, ddy), self.of_dout(ddx, gy)),
            _sum(x, self.of_x(gy, dout), self.of_x(y, gout)),
            _sum(y, self.of_y(gx, dout), self.of_y(x, gout)),
        )


def _bilinear(
    x: Value, y: Value, dout: Value, op: Any, gradient: Any, attributes: dict[str, Any]
) -> _Bilinear:
    def gradients(*operands: Value) -> Gradients:
        return tuple(gradient(*operands, **attributes).values())

    return _Bilinear(x, y, dout, functools.partial(op, **attributes), gradients)


def _multiplication(x: Value, y: Value, dout: Value, axis: int) -> _Bilinear:
    gradient = functools.partial(arithmetic.multiply_grad, axis=axis)
    return _bilinear(x, y, dout, arithmetic.multiply, gradient, {})


@translates("multiply_double_grad")
def multiply_double_grad(
    x: Value,
    y: Value,
    grad_out: Value,
    grad_x_grad: Value | None,
    grad_y_grad: Value | None,
    *,
    axis: int,
) -> Gradients:
    return _multiplication(x, y, grad_out, axis).double_grad(grad_x_grad, grad_y_grad)


@translates("multiply_triple_grad")
def multiply_triple_grad(
    x: Value,
    y: Value,
    fwd_grad_out: Value,
    fwd_grad_grad_x: Value | None,
    fwd_grad_grad_y: Value | None,
    grad_x_grad: Value | None,
    grad_y_grad: Value | None,
    grad_grad_out_grad: Value | None,
    *,
    axis: int,
) -> Gradients:
    return _multiplication(x, y, fwd_grad_out, axis).triple_grad(
        fwd_grad_grad_x, fwd_grad_grad_y, grad_x_grad, grad_y_grad, grad_grad_out_grad
    )


@translates("matmul_double_grad")
def matmul_double_grad(
    x: Value,
    y: Value,
    grad_out: Value,
    grad_x_grad: Value | None,
    grad_y_grad: Value | None,
    *,
    transpose_x: bool,
    transpose_y: bool,
) -> Gradients:
    attributes = {"transpose_x": transpose_x, "transpose_y": transpose_y}
    product = _bilinear(x, y, grad_out, matmul, matmul_grad, attributes)
    return product.double_grad(grad_x_grad, grad_y_grad)


@translates("conv2d_grad_grad", "conv3d_double_grad")
def conv_double_grad(
    input: Value,
    filter: Value,
    grad_out: Value,
    grad_input_grad: Value | None,
    grad_filter_grad: Value | None,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Gradients:
    attributes = {
        **{"strides": strides, "paddings": paddings, "padding_algorithm": padding_algorithm},
        **{"dilations": dilations, "groups": groups, "data_format": data_format},
    }
    conv = _bilinear(input, filter, grad_out, convolution.conv, convolution.conv_grad, attributes)
    return conv.double_grad(grad_input_grad, grad_filter_grad)
