"""Translates kernels that only eager mode calls."""

from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Shape, Value

from .indexing import checked, put, take
from .registry import require, scalar, translates


@translates("contiguous", "assign_to_view")
def contiguous(x: Value) -> Value:
    return x


@translates("fill")
def fill(x: Value, value: Value) -> Value:
    return scalar(value, x.dtype).broadcast_to(x.shape)


@translates("div_scale")
def div_scale(x: Value, scale: Value) -> Value:
    require(x.dtype.is_float, f"it divides {x.dtype}")
    return x / scalar(scale, x.dtype)


class _Rows(NamedTuple):
    """Locates the elements of `x[...]` as rows of `x`, viewed as a matrix of `width` columns."""

    width: Dim
    positions: Value

    def of(self, x: Value) -> Value:
        return x.reshape((x.size // self.width, self.width))


def _rows(
    x: Value,
    index: list[Value],
    shape: Shape,
    strides: Shape,
    layout: Shape,
    steps: Shape,
    offset: Dim,
) -> _Rows:
    """Returns the rows of `x` that an indexing expression selects.

    `layout` has the size of each indexed axis, and ends with the shape that aligns the indices. The
    `steps` of the indexed axes and the `offset` are in bytes, unlike the `strides`.
    """
    aligned = layout[len(layout) - len(shape) :]
    require(len(layout) > len(shape) and layout[-len(shape) - 1] == -1, "its indices are irregular")
    offset, *steps_in_elements = (n // x.dtype.itemsize for n in (offset, *steps))
    distances = (x.size, offset, *strides[:-1], *steps_in_elements)
    is_by_rows = (strides[-1], aligned[-1]) == (1, 1) and all(n % shape[-1] == 0 for n in distances)
    width, outer = (shape[-1], (*shape[:-1], 1)) if is_by_rows else (1, shape)

    positions = ir.full(outer, offset // width, DType.int64)
    for axis, stride in enumerate(strides):
        if stride != 0 and outer[axis] != 1:
            positions += ir.iota(outer, axis) * (stride // width)
    for own, size, step in zip(index, layout, steps_in_elements, strict=False):
        positions += checked(own.reshape(aligned), size) * (step // width)
    return _Rows(width, positions)


@translates("index_elementwise_get", takes_halves=True)
def index_elementwise_get(
    x: Value,
    index: list[Value],
    *,
    input_dims: Shape,
    input_strides: Shape,
    index_dims: Shape,
    index_stride: Shape,
    slice_offset: Dim,
) -> Value:
    """Translates indexing by tensors, which may be mixed with slices."""
    require(input_dims, "its result is a scalar")
    rows = _rows(x, index, input_dims, input_strides, index_dims, index_stride, slice_offset)
    return take(rows.of(x), rows.positions, 0).reshape(input_dims)


@translates("index_elementwise_get_grad", takes_halves=True)
def index_elementwise_get_grad(
    x: Value,
    index: list[Value],
    out_grad: Value,
    *,
    input_dims: Shape,
    input_strides: Shape,
    index_dims: Shape,
    index_stride: Shape,
    slice_offset: Dim,
    accumulate: bool,
) -> Value:
    require(input_dims, "its result is a scalar")
    rows = _rows(x, index, input_dims, input_strides, index_dims, index_stride, slice_offset)
    zeros = rows.of(ir.full_like(x, 0))
    return put(zeros, rows.positions, out_grad, 0, accumulate=accumulate).reshape(x.shape)
