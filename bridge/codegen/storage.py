"""Chooses the values that get memory. Any other is computed inside the loops that read it."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from paddle_bridge.ir import Graph, Value, dims, primitives, sources, views
from paddle_bridge.ir.elementwise import Elementwise

from .elements import unrolled_terms

MAX_INLINED_OPS = 64  # bounds a kernel's size, and the depth of recursion
MAX_RECOMPUTED_OPS = 6
SLOW_OPS = {"exp", "log", "tanh", "erf", "sin", "cos", "power"}
SLOW_OP_COST = 12


class Cost(NamedTuple):
    """A cost counts the ops and the stored values needed to compute one element inline."""

    ops: int = 0
    reads: frozenset[Value] = frozenset()


def values_to_store(graph: Graph, in_memory: Collection[Value]) -> set[Value]:
    """Returns the values to materialise. `in_memory` are read by something other than a loop."""
    required = set(in_memory)
    readers = Counter(graph.results)
    repeats: defaultdict[Value, float] = defaultdict(lambda: 1.0)  # reads of each element
    for node in reversed(graph.nodes):
        if not isinstance(node.op, views.View):
            readers.update(set(node.operands))
            continue
        [x] = node.operands
        readers[x] += readers[node.out]
        repeats[x] = max(repeats[x], repeats[node.out] * elements_in(node.out) / elements_in(x))
        if node.out in required and not node.attrs.get("where"):
            required.add(x)  # and the view becomes strides

    stored: set[Value] = set()
    costs: dict[Value, Cost] = {}
    for node in graph.nodes:
        is_view = isinstance(node.op, views.View)
        terms = unrolled_terms(node)
        in_loops = terms or node.op in (sources.FULL, sources.INDEX, primitives.GATHER)
        for value in node.outputs.values():
            if is_view or in_loops or isinstance(node.op, Elementwise):
                parts = [costs[x] for x in set(node.operands)]
                own = SLOW_OP_COST if node.op.name in SLOW_OPS else bool(parts) and not is_view
                reads = frozenset().union(*(part.reads for part in parts))
                ops = (own + sum(part.ops for part in parts)) * max(1, terms)
                costs[value] = cost = Cost(ops, reads)
                wanted = value in required or _pays(value, cost, readers[value], repeats[value])
                if is_view or not wanted:
                    continue
            stored.add(value)
            costs[value] = Cost(0, frozenset([value]))
    return stored


def _pays(value: Value, cost: Cost, readers: int, repeats: float) -> bool:
    """Says whether storing the value is cheaper than inlining it into its readers."""
    if cost.ops > MAX_INLINED_OPS:
        return True
    if not cost.reads or value.size == 1:  # free of memory traffic, or hoisted out of the loop
        return False
    if repeats >= 2:
        return True
    streams = sum(2 * elements_in(read) >= elements_in(value) for read in cost.reads)
    return readers > 1 and (cost.ops > MAX_RECOMPUTED_OPS or streams > 1)


def elements_in(value: Value) -> int:
    return max(1, dims.estimate(value.size))
