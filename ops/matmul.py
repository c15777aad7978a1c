"""Translates products of matrices and of vectors."""

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.ir import DType, Value, dims, fused
from paddle_bridge.ir.fused.linear import as_matrices, matrix_product

from .registry import Outputs, corrects_paddle, translates


@translates("matmul", "bmm")
def matmul(
    x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Value:
    corrects_paddle(x.dtype is DType.int64, "int64")
    product = matrix_product(*as_matrices(x, y, transpose_x, transpose_y))
    *batch, rows, columns = product.shape
    sides = [size for size, operand in ((rows, x), (columns, y)) if operand.rank > 1]
    return product.reshape((*batch, *sides)) * alpha


@translates("matmul_grad", "bmm_grad")
def matmul_grad(
    x: Value,
    y: Value,
    out_grad: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> dict[str, Value]:
    grads = fused.matmul_grad(
        x, y, out_grad, transpose_x=transpose_x, transpose_y=transpose_y, alpha=alpha
    )
    return {"x_grad": grads.dx, "y_grad": grads.dy}


@translates("linear_v2")
def linear(input: Value, weight: Value, bias: Value, *, transpose_weight: bool = False) -> Value:
    """Translates what Paddle's GPU builds emit for a linear layer with a bias."""
    product = matmul(input, weight, transpose_y=transpose_weight)
    return product + bias.broadcast_to(product.shape)


@translates("linear_v2_grad")
def linear_grad(
    input: Value, weight: Value, bias: Value, out_grad: Value, *, transpose_weight: bool = False
) -> Outputs:
    dx, dw = matmul_grad(input, weight, out_grad, transpose_y=transpose_weight).values()
    return {"input_grad": dx, "weight_grad": dw, "bias_grad": ir.sum_to(out_grad, bias.shape)}


@translates("mv")
def mv(x: Value, vec: Value) -> Value:
    return matmul(x, vec)


@translates("mv_grad")
def mv_grad(x: Value, vec: Value, out_grad: Value) -> Outputs:
    grads = matmul_grad(x, vec, out_grad)
    return {"x_grad": grads["x_grad"], "vec_grad": grads["y_grad"]}


@translates("addmm", "baddbmm")
def addmm(input: Value, x: Value, y: Value, *, alpha: float, beta: float) -> Value:
    """Returns `alpha * x @ y + beta * input`. As in BLAS, a `beta` of 0 hides even a NaN."""
    product = matmul(x, y, alpha=alpha)
    return product + input.broadcast_to(product.shape) * beta if beta else product


@translates("addmm_grad", "baddbmm_grad")
def addmm_grad(
    input: Value, x: Value, y: Value, out_grad: Value, *, alpha: float, beta: float
) -> Outputs:
    grads = matmul_grad(x, y, out_grad, alpha=alpha)
    return grads | {"input_grad": ir.sum_to(out_grad, input.shape) * beta}


@translates("dot")
def dot(x: Value, y: Value) -> Value:
    """Returns the dot product of two vectors, or of each pair of rows."""
    return (x * ir.with_shape(y, x.shape)).sum(-1)


@translates("dot_grad")
def dot_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    per_row = out_grad.reshape(ir.replaced(x.shape, -1, 1))
    return {"x_grad": per_row * y, "y_grad": per_row * x}


_ANY_AXIS = 9  # the default of `cross`, which stands for the first axis of size 3


def _cross_axis(x: Value, axis: int) -> int:
    if axis != _ANY_AXIS:
        return x.axis(axis)
    for axis, size in enumerate(x.shape):
        if size == 3:
            return axis
        ir.assume_nonnegative((size - 3) * (size - 3) - 1, "an open size must not be 3")
    raise Declined("no axis is known to have three elements")


@translates("cross")
def cross(x: Value, y: Value, *, axis: int) -> Value:
    axis = _cross_axis(x, axis)
    shape = ir.replaced(x.shape, axis, 3)
    i = dims.indices(shape)

    def rolled(vectors: Value, steps: int) -> Value:
        index = ir.replaced(i, axis, (i[axis] + steps) % 3)
        return ir.reindex(ir.with_shape(vectors, shape), shape, index)

    return rolled(x, 1) * rolled(y, 2) - rolled(x, 2) * rolled(y, 1)


@translates("cross_grad")
def cross_grad(x: Value, y: Value, out_grad: Value, *, axis: int) -> Outputs:
    axis = _cross_axis(x, axis)
    return {"x_grad": cross(y, out_grad, axis=axis), "y_grad": cross(out_grad, x, axis=axis)}


def _interleaved(x: Value, y: Value) -> tuple[Value, Value]:
    """Gives the operands of a Kronecker product every other axis, so that they broadcast."""
    rank = max(x.rank, y.rank)
    left, right = ((1,) * (rank - value.rank) + value.shape for value in (x, y))
    return x.reshape(n for m in left for n in (m, 1)), y.reshape(n for m in right for n in (1, m))


@translates("kron")
def kron(x: Value, y: Value) -> Value:
    blocks, block = _interleaved(x, y)
    sides = zip(blocks.shape[::2], block.shape[1::2], strict=True)
    return (blocks * block).reshape(m * n for m, n in sides)


@translates("kron_grad")
def kron_grad(x: Value, y: Value, out_grad: Value) -> Outputs:
    blocks, block = _interleaved(x, y)
    dout = out_grad.reshape(ir.broadcast_shapes(blocks.shape, block.shape))
    return {
        "x_grad": ir.sum_to(dout * block, blocks.shape).reshape(x.shape),
        "y_grad": ir.sum_to(dout * blocks, block.shape).reshape(y.shape),
    }
