"""Translates ranking, and the metric built on it."""

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Value

from .indexing import add_along_axis
from .reduction import nonempty_axes
from .registry import Outputs, translates


def _at_least_1d(x: Value) -> Value:
    return x.reshape(x.shape or (1,))


def _ranked(x: Value, k: Dim, axis: int, descending: bool, method: str) -> Outputs:
    rows = ir.move_axis(_at_least_1d(x), axis, -1)
    indices = ir.argsort(rows, k, descending=descending, method=method)
    results = {"out": ir.gather(rows, indices, -1), "indices": indices}
    return {
        name: ir.move_axis(result, -1, axis) if x.rank else result.reshape(())
        for name, result in results.items()
    }


@translates("topk")
def topk(x: Value, *, k: Dim, axis: int, largest: bool, sorted: bool = True) -> Outputs:
    return _ranked(x, k, axis, largest, "top" if sorted else "select")


@translates("argsort")
def argsort(x: Value, *, axis: int, descending: bool, stable: bool = False) -> Outputs:
    rows = _at_least_1d(x)
    return _ranked(x, rows.shape[rows.axis(axis)], axis, descending, "stable" if stable else "sort")


@translates("topk_grad", "argsort_grad")
def topk_grad(x: Value, indices: Value, out_grad: Value, k: Value | None, *, axis: int) -> Value:
    return add_along_axis(x.shape, indices, out_grad, x.axis(axis)) if x.rank else out_grad


def _first_extreme(
    x: Value, combine: str, axis: int, keepdims: bool, flatten: bool, dtype: DType | None
) -> Value:
    """Returns the index of the first maximum or minimum. As in Paddle, NaN is skipped."""
    rows = x.reshape([x.size]) if flatten or not x.rank else x
    [axis] = nonempty_axes(rows, (0 if flatten else axis,))
    numbers = ir.where(ir.is_nan(rows), ir.primitives.identity_of(combine, x.dtype), rows)
    found = ir.equal(numbers, ir.reduce(numbers, combine, axis, keepdims=True))
    position = ir.first_position(found, axis).astype(dtype or DType.int64)
    if rows is not x:
        return position.reshape((1,) * x.rank * keepdims)
    return position if keepdims else position.reshape(x.shape[:axis] + x.shape[axis + 1 :])


@translates("argmax")
def argmax(x: Value, *, axis: int, keepdims: bool, flatten: bool, dtype: DType | None) -> Value:
    return _first_extreme(x, "maximum", axis, keepdims, flatten, dtype)


@translates("argmin")
def argmin(x: Value, *, axis: int, keepdims: bool, flatten: bool, dtype: DType | None) -> Value:
    return _first_extreme(x, "minimum", axis, keepdims, flatten, dtype)


@translates("accuracy", mistyped=["correct", "total"])
def accuracy(x: Value, indices: Value, label: Value) -> Outputs:
    label = label.reshape((indices.shape[0], 1))
    ir.check(label < 0, label, "a label must not be negative")
    correct = ir.equal(indices, label).max(axis=1).astype(DType.int32).sum()
    total = ir.full((), indices.shape[0], DType.int32)
    share = correct.astype(x.dtype) / ir.maximum(total, 1).astype(x.dtype)
    return {"accuracy": share, "correct": correct, "total": total}
