"""Computes once, while loading, what depends only on constants."""

from collections import Counter

from paddle_bridge.ir import Graph, Node, Value, dims, primitives, sources, views
from paddle_bridge.ir.elementwise import Elementwise
from paddle_bridge.ir.weights import Folded

from .rewrite import Replacement, rewrite

_PLAIN_VIEWS = (views.RESHAPE, views.TRANSPOSE, views.BROADCAST)


def fold_constants(graph: Graph) -> Graph:
    """Folds constant subgraphs, except views, which are free, and results that would grow."""
    stored: dict[Value, int] = {}  # for each value that needs no input, the elements behind it

    def visit(node: Node, _: Counter[Value]) -> Replacement | None:
        size = node.out.size if "out" in node.outputs else None
        if not isinstance(size, int) or not all(x in stored for x in node.operands):
            return None
        behind = sum(stored[x] for x in set(node.operands))
        if node.op is sources.CONSTANT:
            stored[node.out] = size
        elif node.op is sources.FULL and not isinstance(node.attrs["value"], dims.Poly):
            stored[node.out] = 0
        elif node.op in _PLAIN_VIEWS:
            stored[node.out] = behind
        elif _computes(node) and 0 < size <= behind:
            folded = Folded(node.out).as_value()
            stored[folded] = size
            return {"out": folded}
        return None

    return rewrite(graph, visit)


def _computes(node: Node) -> bool:
    return isinstance(node.op, Elementwise) or node.op in (primitives.REDUCE, primitives.CONCAT)
