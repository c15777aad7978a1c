"""Drops additions of zero wherever the sign of a zero cannot affect a result.

Adding 0 turns -0 into +0, which decides the sign of an infinity if something divides by it. Paddle
writes every `x * 2` as `x * 2 + 0`, so most such additions only stand in the way of other passes.
"""

from collections import Counter

from paddle_bridge.ir import Graph, Node, Value, elementwise, fused, sources
from paddle_bridge.ir.graph import Op

from .rewrite import Replacement, rewrite

# These ops give the same results for +0 and -0. In a sum, a zero's sign depends on order anyway.
_BLIND = {
    *(elementwise.absolute, elementwise.cos, elementwise.exp, elementwise.log),
    *(fused.conv, fused.conv_input_grad, fused.conv_weight_grad, fused.linear, fused.matmul),
    *(fused.log_softmax, fused.softmax, fused.softmax_cross_entropy, fused.softmax_grad),
}
# These turn the sign of a zero into more than that. Each has the position of the operand.
_SIGN_READERS: dict[Op, int] = {
    elementwise.BITCAST: 0,
    elementwise.power: 0,
    elementwise.divide: 1,
    elementwise.copysign: 1,
}


def drop_added_zeros(graph: Graph) -> Graph:
    signed = _signed(graph)
    old_nodes = (node for node in graph.nodes if node.op is not sources.INPUT)

    def visit(node: Node, _: Counter[Value]) -> Replacement | None:
        old = next(old_nodes)
        if node.op is elementwise.add and old.out not in signed:
            for x, other in (node.operands, node.operands[::-1]):
                if sources.uniform_value(other) == 0:
                    return {"out": x}
        return None

    return rewrite(graph, visit)


def _signed(graph: Graph) -> set[Value]:
    """Returns the values for which the sign of a zero can reach a result."""
    signed = {value for value in graph.results if value.dtype.is_float}
    for node in reversed(graph.nodes):
        if node.op in _SIGN_READERS:
            signed.add(node.operands[_SIGN_READERS[node.op]])
        if not signed.isdisjoint(node.outputs.values()) and not _is_blind(node):
            signed.update(x for x in node.operands if x.dtype.is_float)
    return signed


def _is_blind(node: Node) -> bool:
    if node.op is elementwise.add:
        numbers = map(sources.uniform_value, node.operands)
        return any(number is not None and repr(number) != "-0.0" for number in numbers)
    return node.op in _BLIND or node.attrs.get("combine") == "add"
