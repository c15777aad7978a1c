"""Requests the product by weight-only codes that are not constant (`csrc/cpu/weight_only.cc`)."""

from paddle_bridge.ir import Node
from paddle_bridge.ir.fused.stored_weights import weight_only_matmul
from paddle_bridge.lowering.library import Library, Request, dense

WEIGHT_ONLY = Library()


@WEIGHT_ONLY.supports(weight_only_matmul)
def product(node: Node) -> Request | None:
    if not node.attrs["is_interleaved"]:
        return None
    inputs = dict(zip(("x", "weight", "scales"), map(dense, node.operands), strict=True))
    settings = {name: node.attrs[name] for name in ("bits", "group_size")}
    return Request("weight_only", inputs, {"out": dense(node.out)}, settings=settings)
