"""Lets the input of a max pool die in the forward pass. It is often a network's largest tensor."""

from collections import Counter
from collections.abc import Hashable

from .. import ir
from ..ir import Graph, Node, Value, fused
from ..ir.fused.pooling import to_winners, winners_of
from .pattern import P, Rules
from .rewrite import Replacement, rewrite

_RULES = Rules()
_POOL_GRAD = P.max_pool_grad(P.x, P.maxima, P.dy).single_use().named("dx")


@_RULES.rule(P.select(P.less(0, P.x), _POOL_GRAD, 0))
def take_relu_gradient_first(x: Value, maxima: Value, dy: Value, dx: Value) -> Value:
    """Only a pixel that equals its window's maximum gets anything, so that is tested instead."""
    return fused.max_pool_grad(x, maxima, ir.where(maxima > 0, dy, 0), **dx.node.attrs)


def keep_winners(graph: Graph) -> Graph:
    """The gradient needs only a byte for each window, which is found along with the maximum."""
    if not any(node.op is fused.max_pool_grad for node in graph.nodes):
        return graph
    winners: dict[Hashable, Value] = {}

    def visit(node: Node, _: Counter[Value]) -> Replacement | None:
        if node.op is fused.max_pool:
            [x] = node.operands
            winners[(x, node.out, *node.attrs.values())] = winners_of(x, node.out, **node.attrs)
        elif node.op is fused.max_pool_grad:
            x, maxima, dy = node.operands
            if found := winners.get((x, maxima, *node.attrs.values())):
                return {"out": to_winners(found, dy, x.shape[2:], **node.attrs)}
        return None

    return rewrite(_RULES(graph), visit)
