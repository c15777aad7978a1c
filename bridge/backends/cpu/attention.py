"""The `attention` kernel runs attention for inference (`csrc/cpu/attention.h`)."""

from paddle_bridge.codegen.memory import Strided
from paddle_bridge.ir import DType, Node
from paddle_bridge.ir.fused.attention import attention
from paddle_bridge.lowering.library import Library, Operand, Request, heads_side_by_side, row_major

from .operands import is_contiguous

ATTENTION = Library()


def _by_rows(place: Strided) -> bool:
    return is_contiguous(place, -1)


def _by_rows_or_columns(place: Strided) -> bool:
    return is_contiguous(place, -1) or is_contiguous(place, -2)


@ATTENTION.supports(attention)
def fused_attention(node: Node) -> Request | None:
    """Takes keys and values in float32 or a half type, in the layout that a cache gives them."""
    query, keys, values, mask, visible = node.inputs
    assert query and keys and values
    if query.dtype is not DType.float32:
        return None
    inputs = {
        "query": Operand(query, row_major, _by_rows),
        "keys": Operand(keys, accepts=_by_rows_or_columns),
        "values": Operand(values, accepts=_by_rows_or_columns),
        "mask": mask and Operand(mask, accepts=_by_rows),
        "visible": visible and Operand(visible, accepts=_by_rows),
    }
    out = Operand(node.out, heads_side_by_side, _by_rows)
    settings = {name: node.attrs[name] for name in ("scale", "gain")}
    settings |= {stage: dtype.name for stage, dtype in node.attrs["roundings"]}
    return Request("attention", inputs, {"out": out}, settings=settings)
