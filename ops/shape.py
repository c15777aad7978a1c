"""Ops that change a tensor's shape or the order of its axes."""

from paddle_bridge import ir
from paddle_bridge.ir import Shape, Value, dims

from .registry import Ints, translates


@translates("reshape")
def reshape(x: Value, *, shape: Shape) -> Value:
    """A 0 copies the size that `x` has there, unless `x` is empty."""
    if x.size == 0 and -1 not in shape:
        return x.reshape(shape)
    for axis, size in enumerate(shape):
        if isinstance(size, dims.Poly):  # were it 0 or -1, it would mean something else
            ir.assume_nonnegative(size - 1, "")
        ir.expect(size != 0 or axis < x.rank, f"{x.type} has no axis {axis} to copy the size of")
    return x.reshape(x.shape[axis] if size == 0 else size for axis, size in enumerate(shape))


@translates("flatten")
def flatten(x: Value, *, start_axis: int, stop_axis: int) -> Value:
    if x.rank == 0:
        return x.reshape([1])
    start, stop = x.axis(start_axis), x.axis(stop_axis) + 1
    return x.reshape((*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]))


@translates("unsqueeze")
def unsqueeze(x: Value, *, axis: Ints) -> Value:
    for position in axis:
        x = ir.unsqueeze(x, position)
    return x


@translates("squeeze")
def squeeze(x: Value, *, axis: Ints) -> Value:
    """Axes that are not of size 1 are left alone."""
    named = x.axes(axis or None) if x.rank else ()
    for size in (x.shape[a] for a in named if not isinstance(x.shape[a], int)):
        ir.assume_nonnegative(size - 2, "")
    return x.reshape(n for a, n in enumerate(x.shape) if n != 1 or a not in named)


@translates("reshape_grad", "flatten_grad")
def reshape_grad(x: Value, out_grad: Value) -> Value:
    return out_grad.reshape(x.shape)


@translates("unsqueeze_grad", "squeeze_grad")
def squeeze_grad(x: Value, out_grad: Value, axis: Value | list[Value] | None) -> Value:
    return out_grad.reshape(x.shape)


@translates("transpose")
def transpose(x: Value, *, perm: Ints) -> Value:
    return x.transpose(perm)


@translates("transpose_grad")
def transpose_grad(out_grad: Value, *, perm: Ints) -> Value:
    return out_grad.transpose(ir.inverse_permutation(perm))
