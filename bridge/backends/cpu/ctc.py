"""Requests the CPU's kernel for the CTC loss (`csrc/cpu/ctc.cc`)."""

from paddle_bridge.ir import Node, ctc
from paddle_bridge.lowering.library import Library, Request, dense

CTC = Library()


@CTC.supports(ctc.CTC)
def loss(node: Node) -> Request:
    names = ("log_probs", "labels", "steps", "lengths")
    inputs = dict(zip(names, map(dense, node.operands), strict=True))
    outputs = {name: dense(value) for name, value in node.outputs.items()}
    return Request("ctc", inputs, outputs, settings=node.attrs)
