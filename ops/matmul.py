"""Translates matrix products."""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, fused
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
