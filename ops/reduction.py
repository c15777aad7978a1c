"""Reductions. An empty list of axes means all of them."""

from paddle_bridge.ir import DType, Value, dims

from .registry import Ints, translates


def reduced_axes(x: Value, axis: Ints, reduce_all: bool = False) -> Ints:
    return x.axes(None if reduce_all or not axis or x.rank == 0 else axis)


def spread(gradient: Value, x: Value, axes: Ints) -> Value:
    """A reduction's result or gradient, repeated to the shape of its operand `x`."""
    return gradient.reshape(1 if a in axes else n for a, n in enumerate(x.shape)).broadcast_to(
        x.shape
    )


@translates("sum")
def sum_(x: Value, *, axis: Ints, dtype: DType | None, keepdim: bool) -> Value:
    widened = DType.int64 if x.dtype in (DType.bool, DType.int32) else x.dtype
    return x.astype(dtype or widened).sum(reduced_axes(x, axis), keepdim)


@translates("sum_grad")
def sum_grad(x: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    return spread(out_grad.astype(x.dtype), x, reduced_axes(x, axis, reduce_all))


@translates("mean")
def mean(x: Value, *, axis: Ints, keepdim: bool) -> Value:
    return x.mean(reduced_axes(x, axis), keepdim)


@translates("mean_grad")
def mean_grad(x: Value, out_grad: Value, *, axis: Ints, reduce_all: bool) -> Value:
    axes = reduced_axes(x, axis, reduce_all)
    return spread(out_grad / dims.product(x.shape[a] for a in axes), x, axes)
