"""Rebuilds a graph node by node, which is the only way that passes change one."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from paddle_bridge.ir import Graph, Node, Value, builder, sources
from paddle_bridge.ir.origins import originating_from

Replacement: TypeAlias = Mapping[str, Value]
Visitor: TypeAlias = Callable[[Node, Counter[Value]], Replacement | None]


def rewrite(graph: Graph, visit: Visitor) -> Graph:
    """Offers each node to `visit`, which may answer with new values for its outputs.

    The node's operands have been rewritten already. `visit` also gets their use counts.
    """
    new: dict[Value | None, Value] = {value: value for value in graph.inputs}
    uses = Counter({value: graph.uses[value] for value in graph.inputs})
    with builder.building() as built:
        for old in graph.nodes:
            if old.op is sources.INPUT:
                continue
            # Even an untouched node is made anew, so that age keeps the program's order.
            node = old.with_inputs([new.get(value) for value in old.inputs])
            with originating_from(node.origins):
                outputs = visit(node, uses) or node.outputs
            for name, value in old.outputs.items():
                assert outputs[name].type == value.type, f"a pass changed the type of {value}"
                new[value] = outputs[name]
                uses[outputs[name]] += graph.uses[value]
    return replace(
        graph,
        outputs=tuple(new[value] for value in graph.outputs),
        updates={position: new[value] for position, value in graph.updates.items()},
        checks=tuple(dict.fromkeys(new[value] for value in graph.checks)),
        guards=tuple(dict.fromkeys((*graph.guards, *built.guards))),
    )
