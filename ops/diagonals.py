"""Translates diagonals. Both reading one and embedding one in a matrix are views."""

from paddle_bridge import ir
from paddle_bridge.ir import Shape, Value, dims

from .registry import translates


def _embedded(line: Value, shape: Shape, offset: int, axes: tuple[int, int], fill: float) -> Value:
    """Puts `line` on a diagonal and `fill` elsewhere. With 0, this is the adjoint of `diagonal`."""
    i = dims.indices(shape)
    row, column = (i[axis] for axis in axes)
    others = (index for axis, index in enumerate(i) if axis not in axes)
    stray = column - row - offset
    return ir.reindex(line, shape, (*others, row if offset >= 0 else column), (stray, -stray), fill)


@translates("diagonal")
def diagonal(x: Value, *, offset: int, axis1: int = 0, axis2: int = 1) -> Value:
    starts = {x.axis(axis1): max(-offset, 0), x.axis(axis2): max(offset, 0)}
    ir.expect(len(starts) == 2, "a diagonal needs two axes")
    length = dims.minimum(*(x.shape[axis] - start for axis, start in starts.items()))
    shape = (*(n for axis, n in enumerate(x.shape) if axis not in starts), dims.maximum(length, 0))
    *outer, along = dims.indices(shape)
    others = iter(outer)
    index = [along + starts[axis] if axis in starts else next(others) for axis in range(x.rank)]
    return ir.reindex(x, shape, index)


@translates("diagonal_grad")
def diagonal_grad(x: Value, out_grad: Value, *, offset: int, axis1: int, axis2: int) -> Value:
    return _embedded(out_grad, x.shape, offset, (x.axis(axis1), x.axis(axis2)), 0)


@translates("diag")
def diag(x: Value, *, offset: int, padding_value: float) -> Value:
    """Returns a matrix's diagonal, or the square matrix that has a vector as its diagonal."""
    if x.rank == 2:
        return diagonal(x, offset=offset)
    return _embedded(
        x.reshape([x.size]), (x.size + abs(offset),) * 2, offset, (0, 1), padding_value
    )


@translates("diag_grad")
def diag_grad(x: Value, out_grad: Value, *, offset: int) -> Value:
    if x.rank == 2:
        return _embedded(out_grad, x.shape, offset, (0, 1), 0)
    return diagonal(out_grad, offset=offset).reshape(x.shape)


@translates("diag_embed")
def diag_embed(input: Value, *, offset: int, dim1: int, dim2: int) -> Value:
    matrices = ir.unsqueeze(input, -1)
    axes = matrices.axis(dim1), matrices.axis(dim2)
    ir.expect(input.rank and axes[0] != axes[1], "a diagonal needs two axes")
    *batch, length = input.shape
    for axis in sorted(axes):
        batch.insert(axis, length + abs(offset))
    return _embedded(input, tuple(batch), offset, axes, 0)


@translates("trace")
def trace(x: Value, *, offset: int, axis1: int, axis2: int) -> Value:
    return diagonal(x, offset=offset, axis1=axis1, axis2=axis2).sum(-1)


@translates("trace_grad")
def trace_grad(x: Value, out_grad: Value, *, offset: int, axis1: int, axis2: int) -> Value:
    shape = diagonal(x, offset=offset, axis1=axis1, axis2=axis2).shape
    line = out_grad.reshape(ir.replaced(shape, -1, 1)).broadcast_to(shape)
    return diagonal_grad(x, line, offset=offset, axis1=axis1, axis2=axis2)
