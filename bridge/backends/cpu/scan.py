"""Requests the CPU's kernel for scans (`csrc/cpu/scan.cc`)."""

from paddle_bridge.ir import DType, Node, fused
from paddle_bridge.lowering.library import Library, Request, dense

SCAN = Library()


@SCAN.supports(fused.cumsum, fused.cumprod, fused.running_extreme, fused.linear_recurrence)
def scan(node: Node) -> Request | None:
    if node.out.dtype not in (DType.float32, DType.float64, DType.int32, DType.int64):
        return None
    inputs = dict(zip(("x", "factors"), map(dense, node.operands), strict=False))
    outputs = {name: dense(value) for name, value in node.outputs.items()}
    settings = {name: int(value) for name, value in node.attrs.items()}
    return Request("scan", inputs, outputs, settings={"op": node.op.name, "reverse": 0, **settings})
