"""The CPU's kernel for the CTC loss (csrc/cpu/ctc.cc)."""

from ..ir import Node, ctc
from .library import Library, Request, dense

CTC = Library()


@CTC.supports(ctc.CTC)
def loss(node: Node) -> Request:
    names = ("log_probs", "labels", "steps", "lengths")
    inputs = dict(zip(names, map(dense, node.operands), strict=True))
    outputs = {name: dense(value) for name, value in node.outputs.items()}
    return Request("ctc", inputs, outputs, settings=node.attrs)
