"""Chooses the values that get memory. Any other is computed inside the loops that read it."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from paddle_bridge.ir import Graph, Node, Shape, Value, dims, primitives, sources, views
from paddle_bridge.ir.elementwise import Elementwise
from paddle_bridge.ir.memo import memoised

from .elements import unrolled_terms

MAX_INLINED_OPS = 64  # bounds a kernel's size
MAX_INLINED_VIEWS = 64  # in a row, which each of their readers has to go through
MAX_RECOMPUTED_OPS = 6
MANY_REPEATS = 8
SLOW_OPS = {"exp", "log", "tanh", "erf", "sin", "cos", "atan", "power"}
SLOW_OP_COST = 12


class Cost(NamedTuple):
    """A cost counts the ops and the stored values needed to compute one element inline."""

    ops: int
    reads: frozenset[Value]
    views: int = 0  # on the longest way to a stored value


_FREE = Cost(0, frozenset())


def values_to_store(graph: Graph, in_memory: Collection[Value]) -> set[Value]:
    """Returns the values to materialise. `in_memory` are read by something other than a loop."""
    required = set(in_memory)
    readers = Counter(graph.results)
    repeats: dict[Value, float] = {}  # reads of each element, if more than one
    for node in reversed(graph.nodes):
        if not isinstance(node.op, views.View):
            for x in set(node.operands):
                readers[x] = readers.get(x, 0) + 1
            continue
        [x], view = node.operands, node.out
        readers[x] = readers.get(x, 0) + readers[view]
        through_view = repeats.get(view, 1) * elements_in(view) / elements_in(x)
        repeats[x] = max(repeats.get(x, 1), through_view)
        if view in required and not node.attrs.get("where"):
            required.add(x)  # and the view becomes strides

    stored: set[Value] = set()
    costs: dict[Value, Cost] = {}
    for node in graph.nodes:
        cost = _inline_cost(node, costs)
        for value in node.outputs.values():
            if cost is None:
                is_stored = True
            elif isinstance(node.op, views.View):
                is_stored = cost.views > MAX_INLINED_VIEWS and node.op is not views.BROADCAST
            else:
                is_stored = value in required or _pays(
                    value, cost, readers[value], repeats.get(value, 1)
                )
            if is_stored:
                stored.add(value)
            costs[value] = cost if cost and not is_stored else Cost(0, frozenset([value]))
    return stored


def _inline_cost(node: Node, costs: Mapping[Value, Cost]) -> Cost | None:
    """Returns the cost of computing the node inside its readers, or None if no loop can."""
    if node.op is sources.FULL or node.op is sources.INDEX:
        return _FREE
    if isinstance(node.op, views.View):
        ops, reads, depth = costs[node.operands[0]]
        return Cost(ops, reads, depth + 1)
    is_one_term = isinstance(node.op, Elementwise) or node.op is primitives.GATHER
    if not (terms := 1 if is_one_term else unrolled_terms(node)):
        return None
    ops, reads, depth = SLOW_OP_COST if node.op.name in SLOW_OPS else 1, _FREE.reads, 0
    for x in set(node.operands):
        part = costs[x]
        ops, reads, depth = ops + part.ops, reads | part.reads, max(depth, part.views)
    return Cost(ops * terms, reads, depth)


def _pays(value: Value, cost: Cost, readers: int, repeats: float) -> bool:
    """Says whether storing the value is cheaper than inlining it into its readers."""
    if cost.ops > MAX_INLINED_OPS:
        return True
    if value.size == 1:  # it is hoisted out of the loop
        return False
    if not cost.reads:  # it is free of memory traffic
        return repeats >= MANY_REPEATS and cost.ops > MAX_RECOMPUTED_OPS
    if repeats >= 2:
        return True
    streams = sum(2 * elements_in(read) >= elements_in(value) for read in cost.reads)
    return readers > 1 and (cost.ops > MAX_RECOMPUTED_OPS or streams > 1)


def elements_in(value: Value) -> int:
    return _elements(value.shape)


@memoised
def _elements(shape: Shape) -> int:
    return max(1, dims.estimate(dims.product(shape)))
