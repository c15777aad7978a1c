"""Checks a trace for varying sizes against one for the sizes at hand.

A static graph gives -1 for a size that varies, and some of Paddle's functions compute with that:
`kl_div` divides by it. The two traces of such a layer come out as different graphs.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import paddle

from ... import flags
from ...ir import Value
from ...passes.simplify import simplify
from ...runtime.segment import Sizes
from ..engine_op import Tensor
from .guards import Guards
from .joint import Joint
from .refusal import Refusal
from .trace import Trace


def require_general(
    layer: Any, hollow_arguments: Any, tensors: Sequence[Tensor], shapes: Sequence[Sizes]
) -> None:
    exact = [tuple(tensor.shape) for tensor in tensors]
    if list(shapes) == exact:
        return
    with paddle.no_grad():
        traces = [Trace(layer, hollow_arguments, tensors, s, Guards()) for s in (shapes, exact)]
    numbers: dict[Hashable, int] = {}
    first, second = (_results(trace, [*tensors, *trace.parameters], numbers) for trace in traces)
    if first != second:
        raise Refusal("it computes something else when it does not know its sizes")


def _results(trace: Trace, inputs: Sequence[Tensor], numbers: dict[Hashable, int]) -> list[int]:
    """Numbered so that two are equal if they are computed in the same way from the same inputs."""
    joint = Joint(trace.source, flags.current())
    positions = joint.read + joint.state
    pairs = zip(joint.specs, positions, strict=True)
    graph = simplify(joint.graph([s._replace(shape=tuple(inputs[i].shape)) for s, i in pairs]))
    keys = range(len(inputs), len(inputs) + len(graph.inputs) - len(positions))
    known: dict[Value | None, int] = {
        value: -1 - i for value, i in zip(graph.inputs, (*positions, *keys), strict=True)
    }
    for node in graph.nodes:
        for name, value in node.outputs.items():
            recipe = (node.op, name, repr(node.attrs), *map(known.get, node.inputs))
            known.setdefault(value, numbers.setdefault(recipe, len(numbers)))
    return [known[value] for value in (*graph.outputs, *graph.updates.values())]
