"""Translates ops that make and copy tensors."""

import math
from typing import Any

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.ir import Dim, DType, Shape, Value, dims

from .registry import Bound, Ints, Number, number, require, scalar, translates


@translates("full")
def full(*, shape: Shape, value: Number, dtype: DType) -> Value:
    if isinstance(value, Value):
        return value.astype(dtype).broadcast_to(shape)
    return ir.full(shape, value, dtype)


@translates("full_int_array")
def full_int_array(*, value: Ints, dtype: DType) -> Value:
    return ir.constant(value, dtype)


@translates("full_like")
def full_like(x: Value, value: Value, *, dtype: DType | None) -> Value:
    return scalar(value, dtype or x.dtype).broadcast_to(x.shape)


@translates("full_with_tensor")
def full_with_tensor(value: Value, *, shape: Shape, dtype: DType) -> Value:
    return scalar(value, dtype).broadcast_to(shape)


@translates("full_batch_size_like")
def full_batch_size_like(
    input: Value,
    *,
    shape: Ints,
    value: float,
    dtype: DType,
    input_dim_idx: int,
    output_dim_idx: int,
) -> Value:
    ir.assume_nonnegative(input.size - 1, "the input is empty")  # Paddle then ignores the axes
    return ir.full(ir.replaced(shape, output_dim_idx, input.shape[input_dim_idx]), value, dtype)


@translates("eye")
def eye(*, num_rows: Dim, num_columns: Dim, dtype: DType) -> Value:
    shape = (num_rows, num_rows if num_columns == -1 else num_columns)
    return ir.equal(ir.iota(shape, 0), ir.iota(shape, 1)).astype(dtype)


@translates("sequence_mask")
def sequence_mask(x: Value, *, max_len: Dim, out_dtype: DType) -> Value:
    require(dims.estimate(max_len) >= 0, "the data decides its length")
    ir.assume_nonnegative(max_len, "")
    return (ir.iota([max_len], 0).astype(x.dtype) < ir.unsqueeze(x, -1)).astype(out_dtype)


def _known_number(name: str, operand: Value) -> Any:
    """Returns the operand's compile-time value, which may be a symbolic size cast to a float."""
    known = ir.known_elements(operand)
    if known is None and operand.node.op is ir.elementwise.CAST and operand.dtype.is_float:
        [source] = operand.node.operands
        known = ir.known_elements(source) if source.dtype.is_integer else None
    if not known:
        raise Declined(f"{name} is known only at run time")
    found = known[0]
    return int(found) if isinstance(found, float) and found.is_integer() else found


@translates("arange")
def arange(start: Bound, end: Bound, step: Value, *, dtype: DType) -> Value:
    first, stop, stride = map(_known_number, ("start", "end", "step"), (start, end, step))
    require(not isinstance(stride, dims.Poly), "step depends on a size")
    ir.expect(stride != 0, "step must not be 0")
    if any(isinstance(n, float) for n in (first, stop, stride)):
        fixed = not any(isinstance(n, dims.Poly) for n in (first, stop))
        require(fixed and dtype.is_float, "fractions need fixed bounds and a float result")
        count: Dim = math.ceil(dtype.round(dtype.round(stop - first) / stride))
    else:
        count = dims.ceil_div(stop - first if stride > 0 else first - stop, abs(stride))
    positions = ir.iota([dims.maximum(count, 0)], 0)
    exact = positions.astype(DType.float64) if dtype.is_float else positions
    return ir.elementwise.cast(exact * stride + first, dtype)


@translates("linspace")
def linspace(start: Value, stop: Value, *, number: Dim, dtype: DType) -> Value:
    require(dtype.is_float, f"{dtype} is not supported")
    ir.assume_nonnegative(number, f"cannot make {number} elements")
    first, last = (scalar(end, dtype).astype(DType.float64) for end in (start, stop))
    share = ir.iota([number], 0).astype(DType.float64) / dims.maximum(number - 1, 1)
    return (first * (1 - share) + last * share).astype(dtype)


@translates("assign_value")
def assign_value(
    output: Value | None, *, shape: Ints, dtype: DType, values: tuple[float, ...]
) -> Value:
    constant = ir.constant(values, dtype, shape)
    return assign_out(constant, output) if output else constant


@translates("assign_out_")
def assign_out(x: Value, output: Value) -> Value:
    require(x.type == output.type, f"it may turn {output.type} into {x.type}")
    return x


@translates("increment")
def increment(x: Value, *, value: Number) -> Value:
    return x + number(value, x.dtype)


@translates("numel")
def numel(x: Value) -> Value:
    return ir.full((), x.size, DType.int64)


@translates("shape")
def shape32(input: Value) -> Value:
    return ir.from_dims(input.shape, DType.int32)


@translates("shape64")
def shape64(input: Value) -> Value:
    return ir.from_dims(input.shape)


@translates("assign")
def assign(x: Value) -> Value:
    return x


@translates("cast")
def cast(x: Value, *, dtype: DType) -> Value:
    return x.astype(dtype)
