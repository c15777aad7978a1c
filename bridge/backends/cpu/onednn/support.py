"""What the families share."""

from paddle_bridge.ir import DType, Node
from paddle_bridge.lowering.library import Library

ONEDNN = Library()


def is_float32(node: Node) -> bool:
    return all(value.dtype is DType.float32 for value in node.operands)


def gives_float32(product: Node) -> bool:
    """From float32 or from bfloat16."""
    return product.out.dtype is DType.float32
