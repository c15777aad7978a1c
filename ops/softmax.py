"""Softmax and cross entropy."""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, fused

from .registry import Outputs, require, translates


@translates("softmax")
def softmax(x: Value, *, axis: int) -> Value:
    return fused.softmax(x, axis=x.axis(axis))


@translates("softmax_grad")
def softmax_grad(out: Value, out_grad: Value, *, axis: int) -> Value:
    return fused.softmax_grad(out, out_grad, axis=out.axis(axis))


@translates("log_softmax")
def log_softmax(x: Value, *, axis: int) -> Value:
    return fused.log_softmax(x, axis=x.axis(axis))


@translates("log_softmax_grad")
def log_softmax_grad(out: Value, out_grad: Value, *, axis: int) -> Value:
    return fused.log_softmax_grad(out, out_grad, axis=out.axis(axis))


def check_classes(label: Value, classes: ir.Dim, ignore_index: int) -> None:
    label = label.astype(DType.int64)
    invalid = ((label < 0) | (label >= classes)) & ir.not_equal(label, ignore_index)
    count = classes if isinstance(classes, int) else "the number of classes"
    ir.check(invalid, label, f"a label must be at least 0 and less than {count}")


@translates("cross_entropy_with_softmax")
def cross_entropy_with_softmax(
    input: Value, label: Value, *, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> Outputs:
    require(use_softmax, "use_softmax=False is not supported")
    require(soft_label == label.dtype.is_float, f"the labels are {label.dtype}")
    if not soft_label:
        check_classes(label, input.shape[axis], ignore_index)
    outputs = fused.softmax_cross_entropy(
        input, label, axis=input.axis(axis), ignore_index=ignore_index
    )
    return outputs._asdict()


@translates("cross_entropy_with_softmax_grad")
def cross_entropy_with_softmax_grad(
    label: Value,
    softmax: Value,
    loss_grad: Value,
    *,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
) -> Value:
    require(use_softmax, "use_softmax=False is not supported")
    require(soft_label == label.dtype.is_float, f"the labels are {label.dtype}")
    return fused.softmax_cross_entropy_grad(
        softmax, label, loss_grad, axis=softmax.axis(axis), ignore_index=ignore_index
    )
