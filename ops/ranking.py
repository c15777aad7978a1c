"""Ops that rank elements, and the metric built on them."""

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Value

from .registry import Outputs, translates


@translates("topk")
def topk(x: Value, *, k: Dim, axis: int, largest: bool) -> Outputs:
    rows = ir.move_axis(x, axis, -1)
    indices = ir.argsort(rows, k, descending=largest)
    out = ir.gather(rows, indices, -1)
    return {"out": ir.move_axis(out, -1, axis), "indices": ir.move_axis(indices, -1, axis)}


@translates("accuracy", mistyped=["correct", "total"])
def accuracy(x: Value, indices: Value, label: Value) -> Outputs:
    label = label.reshape((indices.shape[0], 1))
    ir.check(label < 0, label, "a label must not be negative")
    correct = ir.equal(indices, label).max(axis=1).astype(DType.int32).sum()
    total = ir.full((), indices.shape[0], DType.int32)
    share = correct.astype(x.dtype) / ir.maximum(total, 1).astype(x.dtype)
    return {"accuracy": share, "correct": correct, "total": total}
