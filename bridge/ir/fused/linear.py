"""Defines matrix products and their gradients."""

from typing import NamedTuple

from paddle_bridge.ir import dims, primitives, views
from paddle_bridge.ir.builder import assume_equal
from paddle_bridge.ir.elementwise import widened
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value, expect

from .epilogue import epilogue


@fused_op
def matmul(a: Value, b: Value) -> Value:
    """Multiplies two stacks of matrices of the same rank. Batch axes broadcast.

    Either may be of a half type, which counts as float32.
    """
    problem = f"cannot multiply {list(a.shape)} by {list(b.shape)}"
    expect(a.rank == b.rank >= 2, problem)
    assume_equal(a.shape[-1], b.shape[-2], problem)
    a, b = widened(a), widened(b)
    return (views.unsqueeze(a, -1) * views.unsqueeze(b, -3)).sum(-2)


@fused_op
def half_matmul(a: Value, b: Value) -> Value:
    """Multiplies float32 by a half type, for a kernel that widens `b` as it reads it."""
    return matmul(a, widened(b))


@fused_op
def linear(a: Value, b: Value, bias: Value | None = None, *, activation: str = "") -> Value:
    """Multiplies as `matmul` does, then applies a bias and an activation."""
    return epilogue(matmul(a, b), bias, -1, activation)


def matrix_product(x: Value, y: Value) -> Value:
    """Multiplies as NumPy's `matmul` does, for operands of rank 2 or more."""
    if y.rank == 2 and x.rank > 2:  # one tall product beats many short ones
        return matmul(_rows(x), y).reshape((*x.shape[:-1], y.shape[-1]))
    rank = max(x.rank, y.rank)
    x, y = (v.reshape((1,) * (rank - v.rank) + v.shape) for v in (x, y))
    batch = views.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (
        views.with_shape(
            v, (*(1 if m == 1 else n for m, n in zip(v.shape, batch, strict=False)), *v.shape[-2:])
        )
        for v in (x, y)
    )
    return matmul(x, y)


def _rows(x: Value) -> Value:
    return x.reshape((dims.product(x.shape[:-1]), x.shape[-1]))


def as_matrices(x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> tuple[Value, Value]:
    """Returns the operands as they are multiplied.

    A vector becomes a row on the left and a column on the right, whatever its transpose flag.
    """
    expect(x.rank > 0 and y.rank > 0, "cannot multiply a scalar as a matrix")
    left = views.unsqueeze(x, 0) if x.rank == 1 else _transposed(x, transpose_x)
    right = views.unsqueeze(y, 1) if y.rank == 1 else _transposed(y, transpose_y)
    return left, right


def _transposed(x: Value, really: bool = True) -> Value:
    return views.swap_last_axes(x) if really else x


class MatmulGrads(NamedTuple):
    dx: Value
    dy: Value


@fused_op
def matmul_grad(
    x: Value, y: Value, dout: Value, *, transpose_x: bool, transpose_y: bool, alpha: float = 1.0
) -> MatmulGrads:
    """Returns the gradients of `alpha * x @ y`, for any ranks, summed over broadcast axes."""
    left, right = as_matrices(x, y, transpose_x, transpose_y)
    dout = dout.reshape(matrix_product(left, right).shape)

    def gradient(of: Value, a: Value, b: Value, transposed: bool) -> Value:
        if transposed and of.rank > 1:  # computed as it is stored, with no pass to transpose it
            a, b = _transposed(b), _transposed(a)
        if of.rank <= 2 and a.rank == b.rank > 2:  # the product itself can sum over the batch
            a, b = _transposed(_rows(_transposed(a))), _rows(b)
        product = matrix_product(a, b)
        total = primitives.sum_to(product, (*of.shape[:-2], *product.shape[-2:]))
        return total.reshape(of.shape) * alpha

    return MatmulGrads(
        dx=gradient(x, dout, _transposed(right), transpose_x),
        dy=gradient(y, _transposed(left), dout, transpose_y),
    )
