"""Defines the primitives for reducing, joining, indexing by data, sorting and checking."""

from __future__ import annotations

from collections.abc import Sequence

from . import dims, elementwise, sources, views
from .builder import assume_nonnegative
from .dims import Dim, Shape
from .dtypes import DType
from .graph import Axes, Primitive, Type, Value, expect


@Primitive
def REDUCE(x: Type, *, combine: str, axes: tuple[int, ...]) -> Type:
    """Reduces `axes` by `combine`, and keeps them at size 1."""
    expect(combine in ("add", "multiply", "maximum", "minimum"), f"cannot reduce by {combine}")
    expect(x.dtype is not DType.bool or combine.endswith("mum"), f"cannot {combine} booleans")
    expect(not x.dtype.is_half, f"cannot reduce {x.dtype}, which has no arithmetic")
    return Type(x.dtype, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))


@Primitive
def CONCAT(first: Type, *others: Type, axis: int) -> Type:
    for other in others:
        same = Type(other.dtype, views.replaced(other.shape, axis, first.shape[axis])) == first
        expect(same, f"cannot join {first} and {other} along axis {axis}")
    length = dims.total(piece.shape[axis] for piece in (first, *others))
    return Type(first.dtype, views.replaced(first.shape, axis, length))


@Primitive
def GATHER(x: Type, index: Type, *, axis: int) -> Type:
    """Gathers like NumPy's `take_along_axis`, but clamps indices so that reads stay in bounds."""
    fits = index == Type(DType.int64, views.replaced(x.shape, axis, index.shape[axis]))
    expect(fits, f"cannot index {x} by {index} along axis {axis}")
    return Type(x.dtype, index.shape)


@Primitive
def SCATTER_ROWS(
    base: Type | None, rows: Type, updates: Type, *, height: Dim, accumulate: bool
) -> Type:
    """Adds or writes each `updates[i]` to row `rows[i]` of the matrix `base`, in order.

    An absent `base` is all zeros. Updates for rows that do not exist are dropped.
    """
    result = Type(updates.dtype, (height, *updates.shape[1:]))
    fits = len(result.shape) == 2 and rows == Type(DType.int64, updates.shape[:1])
    expect(fits and base in (None, result), f"cannot scatter {updates} by {rows} into {base}")
    expect(not (accumulate and result.dtype.is_half), f"cannot accumulate in {result.dtype}")
    return result


@Primitive
def ARGSORT(x: Type, *, count: Dim, descending: bool, method: str = "stable") -> Type:
    """Returns the first `count` positions in sorted order along the last axis. NaN is largest.

    Unless `method` is "stable", equal elements come in any order, and with "select" all but the
    last do. The CPU then gives Paddle's order (csrc/cpu/sort.cc).
    """
    expect(method in ("stable", "sort", "top", "select"), f"cannot sort by {method}")
    expect(not x.dtype.is_half, f"cannot sort {x.dtype}, which has no arithmetic")
    for margin in (count, x.shape[-1] - count):
        assume_nonnegative(margin, f"cannot take {count} of {x.shape[-1]} elements")
    return Type(DType.int64, views.replaced(x.shape, -1, count))


@Primitive
def CHECK(failed: Type, culprit: Type, *, message: str) -> Type:
    """Stops the run with `message` and `culprit` if `failed`. Its output is only a token."""
    fits = (failed, culprit) == (Type(DType.bool, ()), Type(DType.int64, ()))
    expect(fits, f"cannot check {failed} and report {culprit}")
    return Type(DType.bool, (0,))


def identity_of(combine: str, dtype: DType) -> float:
    return {"add": 0, "multiply": 1, "maximum": dtype.lowest, "minimum": dtype.highest}[combine]


def reduce(x: Value, combine: str, axis: Axes = None, keepdims: bool = False) -> Value:
    axes = x.axes(axis)
    kept = [n for a, n in enumerate(x.shape) if a not in axes]
    if effective := tuple(a for a in axes if x.shape[a] != 1):
        empty = x.size == 0
        x = REDUCE(elementwise.widened(x), combine=combine, axes=effective).astype(x.dtype)
        x = sources.full_like(x, identity_of(combine, x.dtype)) if empty else x
    return x if keepdims else x.reshape(kept)


def sum_to(x: Value, shape: Shape) -> Value:
    """Sums `x` down to `shape`, which is the adjoint of broadcasting."""
    expect(x.rank >= len(shape), f"cannot sum {list(x.shape)} to {list(shape)}")
    padded = (1,) * (x.rank - len(shape)) + shape
    summed = x.sum([axis for axis, n in enumerate(padded) if n == 1], keepdims=True)
    return views.with_shape(summed, padded, "the gradient").reshape(shape)


def concat(pieces: Sequence[Value], axis: int) -> Value:
    first, axis = pieces[0], pieces[0].axis(axis)
    for piece in pieces:
        expect(piece.rank == first.rank, f"cannot join {first.type} and {piece.type}")
    pieces = [views.with_shape(p, views.replaced(first.shape, axis, p.shape[axis])) for p in pieces]
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or [first]
    return pieces[0] if len(pieces) == 1 else CONCAT(*pieces, axis=axis)


def gather(x: Value, index: Value, axis: int) -> Value:
    """Gathers like NumPy's `take_along_axis`, including its broadcasting."""
    axis = x.axis(axis)
    expect(
        index.rank == x.rank and index.dtype.is_integer, f"cannot index {x.type} by {index.type}"
    )
    shape = views.broadcast_shapes(*(views.replaced(v.shape, axis, 1) for v in (x, index)))
    x, index = (v.broadcast_to(views.replaced(shape, axis, v.shape[axis])) for v in (x, index))
    if x.shape[axis] == 0:
        return sources.full(index.shape, 0, x.dtype)
    return GATHER(x, index.astype(DType.int64), axis=axis)


def scatter_rows(base: Value, rows: Value, updates: Value, *, accumulate: bool) -> Value:
    if accumulate and base.dtype.is_half:
        wide_base, wide_updates = map(elementwise.widened, (base, updates))
        return scatter_rows(wide_base, rows, wide_updates, accumulate=True).astype(base.dtype)
    updates = views.with_shape(updates, (*rows.shape, *base.shape[1:]))
    start = None if repr(sources.uniform_value(base)) in ("0", "0.0") else base
    return SCATTER_ROWS(
        start, rows.astype(DType.int64), updates, height=base.shape[0], accumulate=accumulate
    )


def scatter_along(
    base: Value, positions: Value, updates: Value, axis: int, *, accumulate: bool
) -> Value:
    """Scatters like `scatter_rows`, along any axis.

    A position may be out of range only if `axis` is 0.
    """
    outer, inner = dims.product(base.shape[:axis]), dims.product(base.shape[axis + 1 :])
    length, count = base.shape[axis], positions.size
    rows = positions.reshape((1, count)).astype(DType.int64)
    if axis:
        rows = rows + sources.iota((outer, count), 0) * length
    table, updates = (x.reshape((outer * n, inner)) for x, n in ((base, length), (updates, count)))
    result = scatter_rows(table, rows.reshape([rows.size]), updates, accumulate=accumulate)
    return result.reshape(base.shape)


def argsort(x: Value, count: Dim, *, descending: bool, method: str = "stable") -> Value:
    return ARGSORT(elementwise.widened(x), count=count, descending=descending, method=method)


def first_position(found: Value, axis: int) -> Value:
    """Returns the position of the first true element along `axis`, which is kept at size 1.

    If there is none, the result is the length of the axis.
    """
    length, position = found.shape[axis], sources.iota(found.shape, axis)
    if isinstance(length, int) and length <= DType.int32.highest:
        position = position.astype(DType.int32)  # twice as many fit in a vector
    return elementwise.where(found, position, length).min(axis, keepdims=True).astype(DType.int64)
