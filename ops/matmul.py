"""Matrix products."""

from paddle_bridge.ir import Value, fused
from paddle_bridge.ir.fused.linear import as_matrices, matrix_product

from .registry import Outputs, translates


@translates("matmul")
def matmul(
    x: Value, y: Value, *, transpose_x: bool, transpose_y: bool, alpha: float = 1.0
) -> Value:
    product = matrix_product(*as_matrices(x, y, transpose_x, transpose_y))
    *batch, rows, columns = product.shape
    sides = [size for size, operand in ((rows, x), (columns, y)) if operand.rank > 1]
    return product.reshape((*batch, *sides)) * alpha


@translates("matmul_grad")
def matmul_grad(
    x: Value, y: Value, out_grad: Value, *, transpose_x: bool, transpose_y: bool, alpha: float = 1.0
) -> Outputs:
    grads = fused.matmul_grad(
        x, y, out_grad, transpose_x=transpose_x, transpose_y=transpose_y, alpha=alpha
    )
    return {"x_grad": grads.dx, "y_grad": grads.dy}
