"""Gives products and convolutions operands of a half type. Their results stay float32.

Rounding an operand is an ordinary elementwise step, so it joins the loop that makes it.
"""

import functools
from collections import Counter
from collections.abc import Callable

from paddle_bridge.ir import DType, Graph, Node, Value, elementwise, fused, sources, views, widened
from paddle_bridge.ir.fused.attention import attention
from paddle_bridge.ir.fused.inference import conv_layer, linear_layer

from .rewrite import Replacement, rewrite

_CONVOLUTIONS = (fused.conv, fused.conv_input_grad, fused.conv_weight_grad, conv_layer)
_PRODUCTS = (*_CONVOLUTIONS, fused.matmul, fused.linear, linear_layer)


def narrow_products(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Rounds the operands of each product and convolution that has a bfloat16 kernel."""

    @functools.cache
    def narrowed(value: Value) -> Value:
        """Rounds the value beneath any views, so that all readers of a tensor share one copy."""
        if value.node.op not in (views.RESHAPE, views.TRANSPOSE):
            return value.astype(DType.bfloat16)
        return value.node.op.node(narrowed(value.node.operands[0]), **value.node.attrs).out

    def visit(node: Node, _: Counter[Value]) -> Replacement | None:
        if node.op not in _PRODUCTS or node.operands[0].dtype is not DType.float32:
            return None
        if _is_depthwise(node):
            return None
        new = node.with_inputs([*map(narrowed, node.operands[:2]), *node.inputs[2:]])
        return new.outputs if has_kernel(new) else None

    return rewrite(graph, visit)


def narrow_attention(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Runs attention in bfloat16 where there is a kernel, which rounds its result too.

    This pass comes first, as attention that has no kernel is decomposed.
    """

    def visit(node: Node, _: Counter[Value]) -> Replacement | None:
        if node.op is not attention or node.out.dtype is not DType.float32:
            return None
        query, keys, values = (x.astype(DType.bfloat16) for x in node.operands[:3])
        new = attention(query, keys, values, *node.inputs[3:], **node.attrs)
        return {"out": widened(new)} if has_kernel(new.node) else None

    return rewrite(graph, visit)


def read_halves(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    """Has products read a half-typed input, such as a weight, instead of a float32 copy of it."""

    def stored(value: Value) -> Value | None:
        """Returns the same view of an input, without the cast that widens it."""
        node = value.node
        if node.op is sources.INPUT:
            return value if value.dtype.is_half else None
        if node.op is elementwise.CAST and value.dtype is DType.float32:
            return stored(node.operands[0]) if node.operands[0].dtype.is_half else None
        if isinstance(node.op, views.View) and not node.attrs.get("where"):
            source = stored(node.operands[0])
            return source and node.op(source, **node.attrs)
        return None

    def visit(node: Node, _: Counter[Value]) -> Replacement | None:
        if node.op is not fused.matmul or node.operands[0].dtype is not DType.float32:
            return None
        right = stored(node.operands[1])
        new = right and fused.half_matmul(node.operands[0], right)
        return {"out": new} if new and has_kernel(new.node) else None

    return rewrite(graph, visit) if any(x.dtype.is_half for x in graph.inputs) else graph


def _is_depthwise(node: Node) -> bool:
    """Says whether this is a depthwise convolution, which has no channel sum to speed up."""
    weight = node.out if node.op is fused.conv_weight_grad else node.operands[1]
    return node.op in _CONVOLUTIONS and node.attrs["groups"] > 1 and weight.shape[1] == 1
