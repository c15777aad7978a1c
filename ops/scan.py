"""Translates running sums."""

from paddle_bridge import ir
from paddle_bridge.ir import Value, fused

from .registry import translates


@translates("cumsum")
def cumsum(x: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Value:
    if x.rank == 0 and not flatten:
        return ir.full_like(x, 0) if exclusive else x
    x = x.reshape([x.size]) if flatten else x
    return fused.cumsum(x, axis=x.axis(axis), exclusive=exclusive, reverse=reverse)


@translates("cumsum_grad")
def cumsum_grad(
    x: Value, out_grad: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Value:
    sums = cumsum(out_grad, axis=axis, flatten=flatten, exclusive=exclusive, reverse=not reverse)
    return sums.reshape(x.shape)
