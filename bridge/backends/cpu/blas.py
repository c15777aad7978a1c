"""Requests the float64 and integer matrix products that oneDNN lacks (`csrc/cpu/blas.cc`)."""

from paddle_bridge.ir import DType, Node, fused
from paddle_bridge.lowering.library import Library, Operand, Request, dense

from .onednn.matmul import has_dense_rows_or_columns, suits_loops

BLAS = Library()


@BLAS.supports(fused.matmul)
def matmul(node: Node) -> Request | None:
    a, b = node.operands
    if suits_loops(node):
        return None
    if a.dtype is DType.float64:
        left, right = (Operand(x, accepts=has_dense_rows_or_columns) for x in (a, b))
    elif a.dtype in (DType.int32, DType.int64):
        left, right = dense(a), dense(b)
    else:
        return None
    return Request("blas.matmul", {"a": left, "b": right}, {"out": dense(node.out)})
