"""What the families share."""

from ...ir import DType, Node
from ..library import Library

ONEDNN = Library()


def is_float32(node: Node) -> bool:
    return all(value.dtype is DType.float32 for value in node.operands)
