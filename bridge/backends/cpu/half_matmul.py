"""Requests the kernel for products by a half-typed operand that is not constant.

Its code is in `csrc/cpu/half_matmul.cc`.
"""

from paddle_bridge.codegen.memory import Strided
from paddle_bridge.ir import Node, fused
from paddle_bridge.lowering.library import Library, Operand, Request, dense

from .operands import is_contiguous

HALF_MATMUL = Library()


def _has_dense_side(matrices: Strided) -> bool:
    return is_contiguous(matrices, -1) or is_contiguous(matrices, -2)


@HALF_MATMUL.supports(fused.half_matmul)
def half_matmul(node: Node) -> Request:
    a, b = node.operands
    inputs = {
        "a": Operand(a, accepts=lambda place: is_contiguous(place, -1)),
        "b": Operand(b, accepts=_has_dense_side),
    }
    return Request("half_matmul", inputs, {"out": dense(node.out)})
