"""Translates quantisation, in Paddle's fake format and in its ONNX-like one.

Quantised values are whole numbers in a float tensor. As in Paddle's kernels, zero points are
ignored. A gradient passes straight through, even where the value was clipped.
"""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value
from paddle_bridge.ir.fused.quantization import dequantize, quantize

from .registry import Ints, Outputs, require, translates

_MOST_BITS = 24  # which float32 holds exactly
_FLOAT8_MAXIMA = (448, 57344)  # as `qmax`, these ask for rounding to float8


@translates("fake_quantize_abs_max", "fake_channel_wise_quantize_abs_max")
def quantize_abs_max(
    x: Value,
    *,
    bit_length: int,
    round_type: int,
    quant_axis: int | None = None,
    is_test: bool = False,
) -> Outputs:
    require(quant_axis is None or not is_test, "it takes its scales from its own earlier result")
    scale = _abs_max(x, quant_axis)
    out = _quantized(x, scale, quant_axis, _highest(bit_length), round_type)
    return {"out": out, "out_scale": scale}


@translates("fake_quantize_dequantize_abs_max", "fake_channel_wise_quantize_dequantize_abs_max")
def quantize_dequantize_abs_max(
    x: Value, *, bit_length: int, round_type: int, quant_axis: int | None = None
) -> Outputs:
    scale, highest = _abs_max(x, quant_axis), _highest(bit_length)
    whole = _quantized(x, scale, quant_axis, highest, round_type)
    return {"out": _dequantized(whole, scale, quant_axis, highest), "out_scale": scale}


@translates("fake_quantize_range_abs_max")
def quantize_range_abs_max(
    x: Value,
    in_scale: Value,
    iter: Value | None,
    *,
    bit_length: int,
    is_test: bool,
    round_type: int,
) -> Outputs:
    require(is_test, "in training it reads its own earlier results")
    out = _quantized(x, in_scale, None, _highest(bit_length), round_type)
    return {"out": out, "out_scale": in_scale}


def _register_moving_average(op: str, dequantizes: bool) -> None:
    @translates(op)
    def quantize_by_moving_average(
        x: Value,
        in_scale: Value,
        in_accum: Value | None,
        in_state: Value | None,
        *,
        moving_rate: float,
        bit_length: int,
        is_test: bool,
        round_type: int,
    ) -> Outputs:
        if is_test:
            state = _unchanged(in_scale, in_accum, in_state)
        else:
            state = _moving_average(x, in_accum, in_state, moving_rate)
        scale, highest = state["out_scale"], _highest(bit_length)
        whole = _quantized(x, scale, None, highest, round_type)
        return {"out": _dequantized(whole, scale, None, highest) if dequantizes else whole, **state}


_register_moving_average("fake_quantize_moving_average_abs_max", dequantizes=False)
_register_moving_average("fake_quantize_dequantize_moving_average_abs_max", dequantizes=True)


@translates(
    "fake_quantize_dequantize_abs_max_grad",
    "fake_channel_wise_quantize_dequantize_abs_max_grad",
    "fake_quantize_dequantize_moving_average_abs_max_grad",
)
def straight_through(out_grad: Value) -> Value:
    return out_grad


@translates("moving_average_abs_max_scale")
def observe(
    x: Value, in_accum: Value | None, in_state: Value | None, *, moving_rate: float, is_test: bool
) -> Outputs:
    """Passes `x` on. In testing it has no other result, as it cannot see the scale to keep."""
    return {"out": x, **({} if is_test else _moving_average(x, in_accum, in_state, moving_rate))}


@translates("fake_dequantize_max_abs", "dequantize_abs_max", mistyped=["out"])
def dequantize_max_abs(x: Value, scale: Value, *, max_range: float) -> Value:
    return _dequantized(x, scale, None, max_range)


@translates("fake_channel_wise_dequantize_max_abs")
def dequantize_channels(
    x: Value, scales: list[Value], *, quant_bits: Ints, quant_axis: int, x_num_col_dims: int
) -> Value:
    """Dequantises weights by one tensor of scales, or a product by those of both operands."""
    require(1 <= len(scales) <= min(2, len(quant_bits)), "it needs one or two tensors of scales")
    if len(scales) == 1:
        return _dequantized(x, scales[0], _channel_axis(quant_axis), _highest(quant_bits[0]))
    axis, highest = max(x_num_col_dims, 1), _highest(quant_bits[0]) * _highest(quant_bits[1])
    first, second = _fitted(scales[0], x, axis), _fitted(scales[1], x, None)
    return dequantize(x, first, second, axis=axis, highest=highest)


@translates("quantize_linear", mistyped=["out_scale"])
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None,
    in_accum: Value | None,
    in_state: Value | None,
    *,
    quant_axis: int,
    qmax: int,
    round_type: int,
    is_test: bool,
    only_observer: bool,
) -> Outputs:
    axis, state = None if quant_axis < 0 else quant_axis, _unchanged(scale, in_accum, in_state)
    if not is_test and axis is None:
        state = _moving_average(x, in_accum, in_state, 0.9)
    elif not is_test:
        state["out_scale"] = _abs_max(x, axis)
    y = x if only_observer else _quantized(x, state["out_scale"], axis, qmax, round_type)
    return {"y": y, **state}


@translates("dequantize_linear", mistyped=["y", "out_scale"])
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None,
    in_accum: Value | None,
    in_state: Value | None,
    *,
    quant_axis: int,
    qmax: int,
    only_observer: bool,
) -> Outputs:
    axis = None if quant_axis < 0 else _channel_axis(quant_axis)
    y = x if only_observer else _dequantized(x, scale, axis, qmax)
    return {"y": y, **_unchanged(scale, in_accum, in_state)}


def _highest(bits: int) -> int:
    require(2 <= bits <= _MOST_BITS, f"{bits} bits are not supported")
    return (1 << bits - 1) - 1


def _channel_axis(axis: int) -> int:
    require(axis in (0, 1), f"Paddle has no scales along axis {axis}")
    return axis


def _quantized(x: Value, scale: Value, axis: int | None, highest: int, round_type: int) -> Value:
    require(x.dtype is scale.dtype is DType.float32, f"needs float32, got {x.dtype}")
    require(highest not in _FLOAT8_MAXIMA, "float8 is not supported")
    require(round_type in (0, 1), f"the round_type {round_type} is unknown")
    scale = _fitted(scale, x, axis and _channel_axis(axis))
    return quantize(x, scale, axis=axis, highest=highest, ties_to_even=round_type == 0)


def _dequantized(x: Value, scale: Value, axis: int | None, highest: float) -> Value:
    return dequantize(x, _fitted(scale, x, axis), None, axis=axis, highest=highest)


def _fitted(scale: Value, x: Value, axis: int | None) -> Value:
    """Returns a scalar, or a vector along the axis, from scales of any shape.

    Too few or too many are an error in every run, as Paddle's kernels would read past them.
    """
    require(scale.dtype in (DType.float32, DType.float64), f"its scales are {scale.dtype}")
    require(axis is None or axis < x.rank, f"its operand has no axis {axis}")
    shape = () if axis is None else (x.shape[axis],)
    needed = ir.dims.product(shape)
    if isinstance(needed, int) and isinstance(scale.size, int) and scale.size != needed:
        owner = "the whole tensor needs" if axis is None else f"the channels on axis {axis} need"
        count = ir.full((), scale.size, DType.int64)
        ir.check(count >= 0, count, f"the scales do not fit: {owner} {needed}")
        return ir.full(shape, 1, scale.dtype)
    ir.assume_equal(scale.size, needed, "the scales do not fit")
    return scale.reshape(shape)


def _abs_max(x: Value, axis: int | None) -> Value:
    """Returns the largest magnitude of each channel, or of all as one. It passes over NaN."""
    sizes = ir.where(ir.is_nan(x), 0, ir.absolute(x))
    if axis is None:
        return sizes.max().reshape([1])
    require(_channel_axis(axis) < x.rank, f"its operand has no axis {axis}")
    return ir.reduce(sizes, "maximum", [a for a in range(x.rank) if a != axis]).reshape([-1])


def _moving_average(
    x: Value, accum: Value | None, state: Value | None, rate: float
) -> dict[str, Value]:
    require(accum and state, "its moving average has no state")
    assert accum and state
    accum, state = rate * accum + _abs_max(x, None).reshape(()), rate * state + 1
    return {"out_scale": accum / state, "out_accum": accum, "out_state": state}


def _unchanged(scale: Value, accum: Value | None, state: Value | None) -> dict[str, Value]:
    """Returns the results that Paddle leaves alone, which are these operands' own memory."""
    absent = ir.full((), 0, scale.dtype)
    return {"out_scale": scale, "out_accum": accum or absent, "out_state": state or absent}
