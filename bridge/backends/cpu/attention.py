"""The `attention` kernel runs a served model's attention (`csrc/cpu/attention.cc`)."""

from paddle_bridge.codegen.memory import Strided
from paddle_bridge.ir import Node
from paddle_bridge.ir.fused.inference import attention
from paddle_bridge.lowering.library import Library, Operand, Request, heads_side_by_side, row_major

from .onednn.support import is_float32
from .operands import anywhere, is_contiguous

ATTENTION = Library()


@ATTENTION.supports(attention)
def fused_attention(node: Node) -> Request | None:
    query, keys, values, mask = node.inputs
    assert query and keys and values
    if not is_float32(node):
        return None

    def by_rows(place: Strided) -> bool:
        return is_contiguous(place, -1)

    inputs = {
        "query": Operand(query, row_major, by_rows),
        "keys": anywhere(keys),
        "values": anywhere(values),
        "mask": mask and anywhere(mask),
    }
    out = Operand(node.out, heads_side_by_side, by_rows)
    return Request("attention", inputs, {"out": out}, settings=node.attrs)
