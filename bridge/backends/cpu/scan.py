"""Requests the CPU's kernel for cumulative sums (`csrc/cpu/scan.cc`)."""

from paddle_bridge.ir import DType, Node, fused
from paddle_bridge.lowering.library import Library, Request, dense

SCAN = Library()


@SCAN.supports(fused.cumsum)
def cumsum(node: Node) -> Request | None:
    [x] = node.operands
    if x.dtype not in (DType.float32, DType.float64, DType.int32, DType.int64):
        return None
    settings = {name: int(value) for name, value in node.attrs.items()}
    return Request("scan", {"x": dense(x)}, {"out": dense(node.out)}, settings=settings)
