"""Translates medians, other order statistics, and searches in sorted sequences."""

import math

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Shape, Value, dims

from .reduction import nonempty_axes
from .registry import Ints, Outputs, is_bug_compatible, require, translates

MAX_PROBES = 16  # A symbolic length is guarded to need no more bisection steps than this.


class _Rows:
    """Views a tensor with the axes that are reduced merged into a last one."""

    def __init__(self, x: Value, axis: Ints) -> None:
        self._shape, self._axes = x.shape, nonempty_axes(x, axis)
        self._order = [a for a in range(x.rank) if a not in self._axes] + list(self._axes)
        self._moved = x.transpose(self._order)
        self.length = dims.product(x.shape[a] for a in self._axes)
        self.values = self._moved.reshape((*self.reduced_shape(keepdim=False), self.length))

    def reduced_shape(self, keepdim: bool) -> Shape:
        sizes = (1 if a in self._axes else n for a, n in enumerate(self._shape))
        return tuple(n for a, n in enumerate(sizes) if keepdim or a not in self._axes)

    def columns(self, result: Value, count: Dim = 1) -> Value:
        """Reshapes `count` results for each row so that they line up with the rows."""
        return result.reshape(ir.replaced(self.values.shape, -1, count))

    def is_at(self, position: Value) -> Value:
        """Returns a mask that is true at each row's `position`."""
        return ir.equal(ir.iota(self.values.shape, -1), self.columns(position))

    def restored(self, rows: Value) -> Value:
        """Returns a tensor like `values` in the original shape."""
        return rows.reshape(self._moved.shape).transpose(ir.inverse_permutation(self._order))


@translates("kthvalue")
def kthvalue(x: Value, *, k: int, axis: int, keepdim: bool) -> Outputs:
    ir.expect(k > 0, "k must be positive")
    rows = _Rows(x, (axis,))
    order = ir.argsort(rows.values, k, descending=False, method="select")
    position, shape = ir.slice_axis(order, -1, k - 1, 1), rows.reduced_shape(keepdim)
    out = ir.gather(rows.values, position, -1)
    return {"out": out.reshape(shape), "indices": position.reshape(shape)}


@translates("kthvalue_grad")
def kthvalue_grad(x: Value, indices: Value, out_grad: Value, *, axis: int) -> Value:
    require(x.rank, "Paddle's gradient for a scalar is always 1")
    rows = _Rows(x, (axis,))
    return rows.restored(ir.where(rows.is_at(indices), rows.columns(out_grad), 0))


@translates("median")
def median(x: Value, *, axis: Ints, keepdim: bool, mode: str) -> Outputs:
    """Returns the lower of a row's middle elements, or their mean, and where they are.

    A row that holds NaN has the first of those for its median.
    """
    rows = _Rows(x, axis)
    values, length, shape = rows.values, rows.length, rows.reduced_shape(keepdim)
    order = ir.argsort(values, length // 2 + 1, descending=False, method="top")
    lower, upper = (ir.slice_axis(order, -1, n // 2, 1) for n in (length - 1, length))
    nan = ir.first_position(ir.is_nan(values), -1)
    lower, upper = (ir.where(nan < length, nan, middle) for middle in (lower, upper))
    out = ir.gather(values, lower, -1)
    if mode == "min":
        return {"out": out.reshape(shape), "medians": lower.reshape(shape)}
    out = ir.where(ir.equal(lower, upper), out, (out + ir.gather(values, upper, -1)) / 2)
    positions = ir.concat([lower, upper], -1).reshape([2 * nan.size])
    if is_bug_compatible():  # Paddle stores a NaN's position as if each row had only one
        misplaced = ir.pad(ir.where(nan < length, nan, -1).reshape([nan.size]), [0], [nan.size], -1)
        positions = ir.where(misplaced < 0, positions, misplaced)
    return {"out": out.reshape(shape), "medians": positions.reshape((*shape, 2))}


@translates("median_grad")
def median_grad(
    x: Value, out: Value, medians: Value, out_grad: Value, *, axis: Ints, mode: str
) -> Value:
    """Shares the gradient among the elements that equal the median, or else the two around it.

    If the op returned a position to its caller, the element there takes all of it.
    """
    require(x.dtype.is_float, f"it differentiates {x.dtype}")
    rows = _Rows(x, axis)
    middle, dy = rows.columns(out), rows.columns(out_grad)
    if mode == "min" and len(axis) == 1:
        return rows.restored(ir.where(rows.is_at(medians), dy, 0))
    has_share = ir.equal(rows.values, middle) | (ir.is_nan(rows.values) & ir.is_nan(middle))
    count = has_share.astype(DType.int64).sum(-1, keepdims=True)
    if mode == "avg":
        lower, upper = (ir.slice_axis(rows.columns(medians, 2), -1, i, 1) for i in (0, 1))
        has_share = ir.where(count > 0, has_share, rows.is_at(lower) | rows.is_at(upper))
        count = ir.where(count > 0, count, 2)
    return rows.restored(ir.where(has_share, dy / count.astype(x.dtype), 0))


@translates("searchsorted")
def searchsorted(sorted_sequence: Value, values: Value, *, out_int32: bool, right: bool) -> Value:
    """Bisects with the same probes as Paddle, so that even an unsorted sequence gives its result.

    As in Paddle, a value that is not finite goes at the end, and so does `-inf`.
    """
    ir.expect(sorted_sequence.rank, "a scalar is no sequence")
    *batch, length = sorted_sequence.shape
    common = max(sorted_sequence.dtype, values.dtype, key=lambda t: (t.is_float, t.itemsize))
    keys = (
        ir.with_shape(values, (*batch, *values.shape[-1:]))
        if batch
        else values.reshape([values.size])
    )
    sequence, keys = sorted_sequence.astype(common), keys.astype(common)
    probes = ir.bit_length(length, MAX_PROBES)
    index_type = DType.int32 if probes < 31 else DType.int64
    low, high = (ir.full(keys.shape, end, index_type) for end in (0, length))
    for _ in range(probes):
        middle = ir.shift_right(low + high, 1)
        probed = ir.gather(sequence, middle, -1)
        is_later = (low < high) & (~(keys < probed) if right else probed < keys)
        low, high = ir.where(is_later, middle + 1, low), ir.where(is_later, high, middle)
    if values.dtype.is_float:
        low = ir.where(ir.absolute(keys) < math.inf, low, length)
    return low.astype(DType.int32 if out_int32 else DType.int64).reshape(values.shape)
