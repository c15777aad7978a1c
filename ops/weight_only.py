"""Translates the products of `paddle.nn.quant`, whose weights are in 8 or 4 bits."""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value
from paddle_bridge.ir.fused.stored_weights import BAND, dequantised, weight_only_matmul

from .registry import require, translates

_BITS = {"int8": 8, "int4": 4}
_ROW_MAJOR_ARCH, _ANY_ARCH = 70, 0


def _matrix(weight: Value, scales: Value, dtype: str, arch: int, group_size: int) -> Value:
    """Returns the weight in float32."""
    require(dtype in _BITS and group_size in (-1, 64, 128), "its attributes are not supported")
    require(weight.dtype is DType.int8 and weight.rank == 2, "the weight is no matrix of int8")
    rows, terms = weight.shape
    require(isinstance(rows, int) and isinstance(terms, int), "the weight's size is not fixed")
    columns = rows * (8 // _BITS[dtype])
    is_interleaved = arch != _ROW_MAJOR_ARCH and terms % BAND == 0
    has_layout = is_interleaved or arch in (_ROW_MAJOR_ARCH, _ANY_ARCH)
    require(has_layout and terms % 16 == columns % 16 == 0, "the weight's size has no layout")

    groups = ((terms + group_size - 1) // group_size,) if group_size > 0 else ()
    scales = ir.with_shape(scales, (*groups, columns), "the weight's scale")
    require(scales.dtype is DType.float32, f"the scales are {scales.dtype}")
    return dequantised(
        weight, scales, bits=_BITS[dtype], group_size=group_size, is_interleaved=is_interleaved
    )


@translates("weight_only_linear")
def weight_only_linear(
    x: Value,
    weight: Value,
    bias: Value | None,
    weight_scale: Value,
    *,
    weight_dtype: str,
    arch: int,
    group_size: int,
) -> Value:
    require(x.dtype is DType.float32, f"the input is {x.dtype}")
    matrix = _matrix(weight, weight_scale, weight_dtype, arch, group_size)
    rows = x.reshape((-1, x.shape[-1]))
    out = weight_only_matmul(rows, *matrix.node.operands, **matrix.node.attrs)
    if bias:
        out += ir.with_shape(bias, matrix.shape[1:], "the bias")
    return out.reshape((*x.shape[:-1], matrix.shape[1]))


@translates("weight_dequantize")
def weight_dequantize(x: Value, scale: Value, *, algo: str, group_size: int) -> Value:
    dtype = algo.removeprefix("weight_only_")
    return _matrix(x, scale, dtype, _ANY_ARCH, group_size)
