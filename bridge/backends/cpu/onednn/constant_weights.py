"""Runs layers with constant weights on oneDNN's ordinary kernels, with a longer epilogue."""

from dataclasses import replace

from paddle_bridge.ir import Node, fused
from paddle_bridge.ir.fused.inference import conv_layer, linear_layer
from paddle_bridge.lowering.library import Request, dense, row_major

from .support import ONEDNN


@ONEDNN.supports(conv_layer, linear_layer)
def layer(node: Node) -> Request | None:
    *operands, residual = node.inputs
    attrs = dict(node.attrs)
    steps = {name: float(n) for name in ("gain", "shift") if (n := attrs.pop(name)) is not None}
    op = fused.conv if node.op is conv_layer else fused.linear
    plain = ONEDNN.request(Node(op, operands, attrs, {"out": node.out.type}, node.origins))
    if plain is None:
        return None
    out = replace(plain.outputs["out"], value=node.out)
    if residual:  # oneDNN is fast only if the residual has the result's layout
        out = dense(out.value, out.order or row_major)
    return replace(
        plain,
        inputs={**plain.inputs, "residual": residual and replace(out, value=residual)},
        outputs={"out": out},
        settings={**plain.settings, **steps},
    )
