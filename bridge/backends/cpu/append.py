"""Requests the CPU's kernel for extending a cache (`csrc/cpu/append.cc`)."""

from paddle_bridge.ir import Node
from paddle_bridge.ir.fused.append import append
from paddle_bridge.lowering.library import Library, Request, dense

APPEND = Library()


@APPEND.supports(append)
def extend(node: Node) -> Request:
    cache, rows = node.operands
    inputs, outputs = {"cache": dense(cache), "rows": dense(rows)}, {"out": dense(node.out)}
    length, axis = node.attrs["length"], node.attrs["axis"]
    return Request("append", inputs, outputs, {"length": (length,)}, {"axis": axis})
