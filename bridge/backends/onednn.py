"""The fused ops that oneDNN runs. Their kernels are in csrc/onednn."""

from ..codegen.memory import Strided
from ..ir import DType, Node, Shape, Value, fused
from ..ir.fused_op import FusedOp
from .library import Library, Operand, Request, channels_last

ONEDNN = Library()
MAX_RANK = 12


def _is_float32(node: Node) -> bool:
    return all(value.dtype is DType.float32 for value in node.operands)


def _has_dense_rows_or_columns(matrices: Strided) -> bool:
    sides = zip(matrices.shape[-2:], matrices.strides[-2:], strict=True)
    return matrices.is_nested() and any(stride == 1 or size == 1 for size, stride in sides)


@ONEDNN.supports(fused.matmul, fused.linear)
def matmul(node: Node) -> Request | None:
    if not _is_float32(node) or node.out.rank > MAX_RANK:
        return None
    a, b, *bias = node.operands
    inputs = {
        "a": Operand(a, accepts=_has_dense_rows_or_columns),
        "b": Operand(b, accepts=_has_dense_rows_or_columns),
        "bias": Operand(bias[0]) if bias else None,
    }
    settings = {"activation": node.attrs.get("activation", "")}
    return Request("onednn.matmul", inputs, {"out": Operand(node.out)}, settings=settings)


def _image(value: Value) -> Operand:
    return Operand(value, channels_last)


@ONEDNN.supports(fused.conv, fused.conv_input_grad, fused.conv_weight_grad)
def convolution(node: Node) -> Request | None:
    if not _is_float32(node) or node.out.rank > 5:
        return None
    assert isinstance(node.op, FusedOp)
    inputs = {
        name: value and (_image(value) if name in ("x", "dy") else Operand(value))
        for name, value in zip(node.op.input_names, node.inputs, strict=True)
    }
    out = Operand(node.out) if node.op is fused.conv_weight_grad else _image(node.out)
    geometry: dict[str, Shape] = {**node.attrs["sliding"]._asdict(), "groups": (node.attrs["groups"],)}
    settings = {"activation": node.attrs.get("activation", "")}
    return Request(f"onednn.{node.op.name}", inputs, {"out": out}, geometry, settings)
