"""Translates activations."""

import math

from paddle_bridge import ir
from paddle_bridge.ir import Value

from .joining import cut
from .registry import Outputs, translates

_GELU_SLOPE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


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


@translates("logsigmoid")
def logsigmoid(x: Value) -> Value:
    return ir.minimum(x, 0) - ir.log1p(ir.exp(-ir.absolute(x)))


@translates("logsigmoid_grad")
def logsigmoid_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * sigmoid(-x)


@translates("silu", "swish")
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@translates("silu_grad", "swish_grad")
def silu_grad(x: Value, out: Value | None, out_grad: Value) -> Value:
    gate = sigmoid(x)
    return out_grad * (gate * (1 + x * (1 - gate)))


def _gate_and_content(x: Value, y: Value | None) -> tuple[Value, Value]:
    """Returns `x` and `y`, or the two halves of the last axis of `x` if there is no `y`."""
    if y:
        return x, ir.with_shape(y, x.shape)
    gate, content = cut(x, -1, [x.shape[x.axis(-1)] // 2] * 2)
    return gate, content


@translates("swiglu")
def swiglu(x: Value, y: Value | None) -> Value:
    gate, content = _gate_and_content(x, y)
    return silu(gate) * content


@translates("swiglu_grad")
def swiglu_grad(x: Value, y: Value | None, out_grad: Value) -> Outputs:
    gate, content = _gate_and_content(x, y)
    dx, dy = silu_grad(gate, None, out_grad * content), out_grad * silu(gate)
    return {"x_grad": dx, "y_grad": dy} if y else {"x_grad": ir.concat([dx, dy], -1)}


def _gelu_gate(x: Value, approximate: bool) -> Value:
    """Returns the normal CDF. The approximation `(1 + tanh(u)) / 2` equals `sigmoid(2 * u)`."""
    if approximate:
        return sigmoid(x * (_GELU_SLOPE + _GELU_SLOPE * _GELU_CUBIC * (x * x)))
    return 0.5 + 0.5 * ir.erf(x * math.sqrt(0.5))


@translates("gelu")
def gelu(x: Value, *, approximate: bool) -> Value:
    return x * _gelu_gate(x, approximate)


@translates("gelu_grad")
def gelu_grad(x: Value, out_grad: Value, *, approximate: bool) -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate:
        density = gate * (1 - gate) * (_GELU_SLOPE + 3 * _GELU_SLOPE * _GELU_CUBIC * (x * x))
    else:
        density = ir.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return out_grad * (gate + x * density)


@translates("softplus")
def softplus(x: Value, *, beta: float, threshold: float) -> Value:
    return ir.where(x * beta > threshold, x, ir.log1p(ir.exp(x * beta)) / beta)


@translates("softplus_grad")
def softplus_grad(x: Value, out_grad: Value, *, beta: float, threshold: float) -> Value:
    return ir.where(x * beta > threshold, out_grad, out_grad * sigmoid(x * beta))


@translates("mish")
def mish(x: Value, *, lambda_: float) -> Value:
    return x * ir.tanh(softplus(x, beta=1, threshold=lambda_))


@translates("mish_grad")
def mish_grad(x: Value, out_grad: Value, *, lambda_: float) -> Value:
    gate = ir.tanh(softplus(x, beta=1, threshold=lambda_))
    return out_grad * (gate + x * (1 - gate * gate) * sigmoid(x))


@translates("softsign")
def softsign(x: Value) -> Value:
    return x / (1 + ir.absolute(x))


@translates("softsign_grad")
def softsign_grad(x: Value, out_grad: Value) -> Value:
    divisor = 1 + ir.absolute(x)
    return out_grad / (divisor * divisor)


@translates("stanh")
def stanh(x: Value, *, scale_a: float, scale_b: float) -> Value:
    return scale_b * ir.tanh(scale_a * x)


@translates("stanh_grad")
def stanh_grad(x: Value, out_grad: Value, *, scale_a: float, scale_b: float) -> Value:
    return tanh_grad(ir.tanh(scale_a * x), out_grad * (scale_a * scale_b))


@translates("tanh_shrink")
def tanh_shrink(x: Value) -> Value:
    return x - ir.tanh(x)


@translates("tanh_shrink_grad")
def tanh_shrink_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * ir.tanh(x) * ir.tanh(x)


@translates("elu")
def elu(x: Value, *, alpha: float) -> Value:
    return ir.where(x < 0, alpha * (ir.exp(x) - 1), x)


@translates("elu_grad")
def elu_grad(x: Value, out: Value, out_grad: Value, *, alpha: float) -> Value:
    return ir.where(x > 0, out_grad, out_grad * (out + alpha))


@translates("selu")
def selu(x: Value, *, scale: float, alpha: float) -> Value:
    return scale * ir.where(x > 0, x, alpha * (ir.exp(x) - 1))


@translates("selu_grad")
def selu_grad(out: Value, out_grad: Value, *, scale: float, alpha: float) -> Value:
    return out_grad * ir.where(out > 0, scale, out + scale * alpha)


@translates("celu")
def celu(x: Value, *, alpha: float) -> Value:
    return ir.where(x < 0, alpha * (ir.exp(x / alpha) - 1), x)


@translates("celu_grad")
def celu_grad(x: Value, out_grad: Value, *, alpha: float) -> Value:
    return ir.where(x > 0, out_grad, out_grad * ir.exp(x / alpha))


@translates("leaky_relu")
def leaky_relu(x: Value, *, negative_slope: float) -> Value:
    return ir.where(x < 0, x * negative_slope, x)


@translates("leaky_relu_grad")
def leaky_relu_grad(x: Value, out_grad: Value, *, negative_slope: float) -> Value:
    return ir.where(x < 0, out_grad * negative_slope, out_grad)


def _prelu_slopes(x: Value, alpha: Value, data_format: str, mode: str) -> Value:
    if mode == "channel":
        return ir.along(alpha, 1 if data_format.startswith("NC") else -1, x.rank)
    return alpha.reshape(x.shape[1:] if mode == "element" else ())


@translates("prelu")
def prelu(x: Value, alpha: Value, *, data_format: str, mode: str) -> Value:
    return ir.where(x > 0, x, x * _prelu_slopes(x, alpha, data_format, mode))


@translates("prelu_grad")
def prelu_grad(x: Value, alpha: Value, out_grad: Value, *, data_format: str, mode: str) -> Outputs:
    slopes = _prelu_slopes(x, alpha, data_format, mode)
    return {
        "x_grad": ir.where(x > 0, out_grad, out_grad * slopes),
        "alpha_grad": ir.sum_to(ir.where(x > 0, 0, out_grad * x), slopes.shape).reshape(
            alpha.shape
        ),
    }


@translates("hardtanh")
def hardtanh(x: Value, *, t_min: float, t_max: float) -> Value:
    return ir.clip(x, t_min, t_max)


@translates("hardtanh_grad")
def hardtanh_grad(x: Value, out_grad: Value, *, t_min: float, t_max: float) -> Value:
    return ir.where((x > t_min) & (x < t_max), out_grad, 0)


@translates("relu6")
def relu6(x: Value) -> Value:
    return ir.clip(x, 0, 6)


@translates("relu6_grad")
def relu6_grad(out: Value, out_grad: Value) -> Value:
    return hardtanh_grad(out, out_grad, t_min=0, t_max=6)


@translates("hardsigmoid")
def hardsigmoid(x: Value, *, slope: float, offset: float) -> Value:
    return ir.clip(x * slope + offset, 0, 1)


@translates("hardsigmoid_grad")
def hardsigmoid_grad(out: Value, out_grad: Value, *, slope: float) -> Value:
    return hardtanh_grad(out, out_grad * slope, t_min=0, t_max=1)


@translates("hardswish")
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x, slope=1 / 6, offset=0.5)


@translates("hardswish_grad")
def hardswish_grad(x: Value, out_grad: Value) -> Value:
    return out_grad * ir.where(x >= 3, 1, ir.where(x <= -3, 0, x * (1 / 3) + 0.5))


@translates("hardshrink")
def hardshrink(x: Value, *, threshold: float) -> Value:
    return ir.where(ir.absolute(x) < threshold, x * 0, x)


@translates("hardshrink_grad")
def hardshrink_grad(x: Value, out_grad: Value, *, threshold: float) -> Value:
    return ir.where(ir.absolute(x) >= threshold, out_grad, 0)


@translates("softshrink")
def softshrink(x: Value, *, threshold: float) -> Value:
    return x - ir.clip(x, -threshold, threshold)


@translates("softshrink_grad")
def softshrink_grad(x: Value, out_grad: Value, *, threshold: float) -> Value:
    return ir.where(ir.absolute(x) > threshold, out_grad, 0)


@translates("thresholded_relu")
def thresholded_relu(x: Value, *, threshold: float, value: float = 0.0) -> Value:
    return ir.where(x <= threshold, value, x)


@translates("thresholded_relu_grad")
def thresholded_relu_grad(x: Value, out_grad: Value, *, threshold: float) -> Value:
    return ir.where(x > threshold, out_grad, 0)
