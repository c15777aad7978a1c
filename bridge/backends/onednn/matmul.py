"""Matrix products."""

from ...codegen.memory import Strided
from ...ir import Node, fused
from ..library import Operand, Request
from .support import ONEDNN, gives_float32

MAX_RANK = 12


def _has_dense_rows_or_columns(matrices: Strided) -> bool:
    sides = zip(matrices.shape[-2:], matrices.strides[-2:], strict=True)
    return matrices.is_nested() and any(stride == 1 or size == 1 for size, stride in sides)


@ONEDNN.supports(fused.matmul, fused.linear)
def matmul(node: Node) -> Request | None:
    if not gives_float32(node) or node.out.rank > MAX_RANK:
        return None
    a, b, *bias = node.operands
    inputs = {
        "a": Operand(a, accepts=_has_dense_rows_or_columns),
        "b": Operand(b, accepts=_has_dense_rows_or_columns),
        "bias": Operand(bias[0]) if bias else None,
    }
    settings = {"activation": node.attrs.get("activation", "")}
    return Request("onednn.matmul", inputs, {"out": Operand(node.out)}, settings=settings)
