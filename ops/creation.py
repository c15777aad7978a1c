"""Ops that make a tensor, or copy one."""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Shape, Value

from .registry import Ints, scalar, translates


@translates("full")
def full(*, shape: Ints, value: float, dtype: DType) -> Value:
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


@translates("shape64")
def shape64(input: Value) -> Value:
    return ir.from_dims(input.shape)


@translates("assign")
def assign(x: Value) -> Value:
    return x


@translates("cast")
def cast(x: Value, *, dtype: DType) -> Value:
    return x.astype(dtype)
