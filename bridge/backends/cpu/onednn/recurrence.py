"""Requests the oneDNN-based kernels for recurrent layers and their gradients."""

from paddle_bridge.codegen.memory import Strided
from paddle_bridge.ir import DType, Node
from paddle_bridge.ir.graph import Op
from paddle_bridge.ir.recurrence import RECURRENCE, RECURRENCE_GRAD
from paddle_bridge.lowering.library import Operand, Request, dense

from .support import ONEDNN

_INPUTS: dict[Op, tuple[str, ...]] = {
    RECURRENCE: ("projected", "weight", "bias", "hidden", "memory", "lengths"),
    RECURRENCE_GRAD: (
        *("saved", "weight", "hiddens", "memories"),
        *("dout", "dlast_hidden", "dlast_memory", "lengths"),
    ),
}


def _has_dense_rows(sequence: Strided) -> bool:
    return sequence.strides[-1] == 1


@ONEDNN.supports(*_INPUTS)
def recurrence(node: Node) -> Request | None:
    if any(x.dtype is not DType.float32 for x in node.operands if x.dtype.is_float):
        return None
    given = zip(_INPUTS[node.op], node.inputs, strict=True)
    inputs = {name: dense(x) for name, x in given if x}
    if "dout" in inputs:  # often transposed, broadcast, or one direction's half
        inputs["dout"] = Operand(inputs["dout"].value, inputs["dout"].order, _has_dense_rows)
    outputs = {name: dense(value) for name, value in node.outputs.items()}
    settings = {"cell": node.attrs["cell"], "reverse": int(node.attrs["reverse"])}
    return Request(f"onednn.{node.op}", inputs, outputs, settings=settings, accepts_empty=True)
