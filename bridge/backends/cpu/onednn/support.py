"""Defines the oneDNN library, and the type checks that its kernel families share."""

from paddle_bridge.ir import DType, Node
from paddle_bridge.lowering.library import Library

ONEDNN = Library()


def is_float32(node: Node) -> bool:
    return all(value.dtype is DType.float32 for value in node.operands)


def gives_float32(product: Node) -> bool:
    """Says whether the result is float32. The operands may be float32 or bfloat16."""
    return product.out.dtype is DType.float32
